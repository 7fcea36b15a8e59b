"""The shipped ports beside TRL's originals. Only the model's name is replaced in either script."""

import json
import os
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file

from swift_megatron import TrainConfig
from swift_megatron.errors import ConfigError
from tests.api.scripts import column, log_of
from tests.support.ranks import run_ranks

EXAMPLES = Path(__file__).parents[2] / "examples"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def run_script(name, model, folder):
    source = (EXAMPLES / "python" / name).read_text()
    assert MODEL in source
    os.chdir(folder)
    with (
        patch("datasets.config.HF_DATASETS_CACHE", folder / "cache"),
        patch("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True),
    ):
        exec(compile(source.replace(MODEL, str(model)), name, "exec"), {"__name__": "__main__"})


def run_port(task, model, folder):
    """Gives the prompts' and the completions' ids of each rollout."""
    from swift_megatron.rewards.scorer import RewardScorer

    rollouts, score = [], RewardScorer.score

    def noting(self, samples, completions, **keywords):
        rollouts.append(([each.prompt.tolist() for each in samples], [each.tokens.tolist() for each in completions]))
        return score(self, samples, completions, **keywords)

    with patch.object(RewardScorer, "score", noting):
        run_script(f"{task}.py", model, folder)
    return rollouts


def run_original(task, model, folder, rollouts):
    """The two samplers draw differently, so TRL's `generate` answers each prompt with what the port sampled for it."""
    from transformers import GenerationMixin

    def replay(self, input_ids, attention_mask, generation_config, **_):
        prompts, completions = rollouts.pop(0)
        assert [ids[mask.bool()].tolist() for ids, mask in zip(input_ids, attention_mask, strict=True)] == prompts
        assert generation_config.temperature == 1
        completions = [torch.tensor(each, device=input_ids.device) for each in completions]
        padded = torch.nn.utils.rnn.pad_sequence(completions, True, generation_config.pad_token_id)
        return torch.cat([input_ids, padded], 1)

    with patch.object(GenerationMixin, "generate", replay), pytest.MonkeyPatch.context() as patches:
        patches.chdir(folder)
        run_script(f"trl_{task}.py", model, folder)
    assert not rollouts


@pytest.mark.medium
@pytest.mark.filterwarnings("ignore:.*pin_memory")
@pytest.mark.parametrize("task", ["dpo", "grpo"])
def test_a_port_gives_trls_losses_gradient_norms_and_weights(task, tiny_model, tmp_path):
    model = tiny_model(num_hidden_layers=2)
    (tmp_path / "examples").symlink_to(EXAMPLES)
    (rollouts,) = run_ranks(1, run_port, task, model, tmp_path)
    run_original(task, model, tmp_path, rollouts)

    (ours,), theirs = tmp_path.glob(f"output/{task}/v0-*"), tmp_path / f"output/trl_{task}"
    history = json.loads((theirs / "checkpoint-10/trainer_state.json").read_text())["log_history"]
    for key in ("loss", "grad_norm", "learning_rate", "reward" if task == "grpo" else "rewards/margins"):
        expected = column(history, key)
        assert len(expected) == 10
        # GRPO's loss is rounding noise at a step whose completions have one length.
        assert len({round(value, 7 if "rate" in key else 3) for value in expected}) > 2
        assert column(log_of(ours), key) == pytest.approx(expected, rel=1e-4, abs=1e-12 if "rate" in key else 1e-5), key
    folders = (model, ours / "checkpoint-10", theirs / "checkpoint-10")
    start, own, trls = (load_file(folder / "model.safetensors") for folder in folders)
    for name in start:
        assert (own[name] - trls[name]).norm() < 0.01 * (trls[name] - start[name]).norm(), name


@pytest.mark.parametrize("task", ["dpo", "grpo"])
def test_a_port_has_fewer_than_15_lines(task):
    assert len((EXAMPLES / "python" / f"{task}.py").read_text().splitlines()) < 15


@pytest.mark.medium
@pytest.mark.parametrize("task", ["dpo", "grpo"])
def test_the_defaults_are_those_of_the_installed_trl(task, tmp_path):
    import trl

    theirs, ours = getattr(trl, f"{task.upper()}Config")(tmp_path, bf16=False), TrainConfig.with_trl_defaults(task)
    same = ["weight_decay", "adam_beta1", "adam_beta2", "num_train_epochs", "beta"]
    same += ["max_length"] if task == "dpo" else ["temperature", "num_generations", "max_completion_length", "epsilon"]
    names = {"lr": "learning_rate", "lr_decay_style": "lr_scheduler_type", "clip_grad": "max_grad_norm"}
    names |= {"global_batch_size": "per_device_train_batch_size", **{name: name for name in same}}
    assert {name: getattr(ours, name) for name in names} == {name: getattr(theirs, names[name]) for name in names}
    assert ours.loss_type in (theirs.loss_type, [theirs.loss_type])


def test_given_flags_win_and_other_tasks_are_refused():
    config = TrainConfig.with_trl_defaults("dpo", lr=0.1, train_iters=5)
    assert (config.lr, config.train_iters, config.num_train_epochs) == (0.1, 5, None)
    with pytest.raises(ConfigError, match="not for ppo"):
        TrainConfig.with_trl_defaults("ppo")
