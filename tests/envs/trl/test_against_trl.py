"""TRL's own tool loop gets the same sampled turns, and must build the same episodes and take the same steps."""

import functools
import shutil
from importlib import resources

import pytest

from tests.envs.trl import plugin
from tests.support.episodes import MODEL, Scenario
from tests.support.models import write_rows
from tests.support.trl_arguments import plain_sgd_on_cpu
from tests.trainers.online.runs import assert_matches, cases

CASES = {
    "tools and an environment": {"tools": ["add", "repeat"], "environment_factory": "Counter"},
    "tools": {"tools": ["add", "repeat"], "overlong_filter": True},
    "qwen3": {"tools": ["add", "repeat"]},
    "one round": {"tools": ["add", "repeat"], "max_tool_calling_iterations": 1},
    "environments by column": {"tools": ["add"], "environment_factory": "BY_COLUMN"},
}
ROWS = [
    {"prompt": [{"role": "user", "content": f"Task {n}."}], "target": n + 1, "environment": name}
    for n, name in enumerate(["counter", "silent"] * 2)
]


@pytest.fixture(scope="module")
def scenario(tiny_model, tmp_path_factory):
    @functools.cache
    def build(case):
        folder = tmp_path_factory.mktemp("tools")
        model = shutil.copytree(tiny_model("llama", **MODEL), folder / "model")
        template, script = ("qwen3", plugin.thinking_script) if case == "qwen3" else ("qwen2_5", plugin.script)
        (model / "chat_template.jinja").write_text(
            (resources.files("trl") / f"chat_templates/{template}.jinja").read_text()
        )
        flags = {"external_plugins": [plugin.__file__], "reward_funcs": ["checksum"], "max_completion_length": 600}
        flags |= {"beta": 0.1, "loss_type": ["dapo"]}
        return Scenario(model, write_rows(folder / "rows.jsonl", ROWS), script, **flags | CASES[case])

    return build


def train_with_trl(config, run, folder):
    import datasets
    import transformers
    import trl

    gradients, batches, steps = [], [], iter(run.turns)

    class Replaying(trl.GRPOTrainer):
        def _generate_and_score_completions(self, inputs):
            played = next(steps)
            self.waiting = [list(played[episode]) for episode in sorted(played)]
            batches.append(super()._generate_and_score_completions(inputs))
            assert not any(self.waiting), "we sampled a turn that TRL did not ask for"
            return batches[-1]

        def _generate_single_turn(self, prompt_ids, *_, **__):
            turns, left = [], iter(self.waiting)
            for context in prompt_ids:
                own = next((each for each in left if each and each[0].context == context), None)
                assert own, f"we sampled no turn behind {self.processing_class.decode(context)}"
                turns.append(own.pop(0).tokens)
            return [list(each) for each in turns], None, None

    class Gradients(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            gradients.append({name: parameter.grad.clone() for name, parameter in model.named_parameters()})

    same = ["num_generations", "max_completion_length", "temperature", "beta", "max_tool_calling_iterations"]
    arguments = trl.GRPOConfig(
        **{name: getattr(config, name) for name in same},
        loss_type=config.loss_type[0],
        use_bias_correction_kl=False,
        mask_truncated_completions=config.overlong_filter,
        shuffle_dataset=False,
        **plain_sgd_on_cpu(config, folder),
    )
    trainer = Replaying(
        config.model,
        reward_funcs=[plugin.checksum],
        args=arguments,
        train_dataset=datasets.Dataset.from_list(ROWS),
        tools=[getattr(plugin, name) for name in config.tools],
        environment_factory=config.environment_factory and getattr(plugin, config.environment_factory),
        callbacks=[Gradients()],
    )
    trainer.train()
    return trainer.state.log_history[:-1], gradients, batches


@pytest.mark.medium
@pytest.mark.filterwarnings("ignore:.*experimental")
@pytest.mark.parametrize("case", cases(CASES, quick=["tools and an environment"]))
def test_episodes_loss_and_gradients_match_trl(case, scenario, tmp_path):
    ours, config = scenario(case).run(), scenario(case).config()
    history, gradients, batches = train_with_trl(config, ours, tmp_path)

    theirs = [
        (ids[real.bool()].tolist(), mask[real.bool()].bool().tolist())
        for batch in batches
        for ids, real, mask in zip(batch["completion_ids"], batch["completion_mask"], batch["tool_mask"], strict=True)
    ]
    own = [(each.tokens.tolist(), each.policy_mask.tolist()) for each in ours.episodes]
    masked = [config.overlong_filter and each.truncated for each in ours.episodes]
    assert [([], []) if is_masked else each for each, is_masked in zip(own, masked, strict=True)] == theirs
    keys = ["loss", "kl", "reward", "completions/mean_length", "completions/clipped_ratio", "rewards/checksum/mean"]
    keys += ["tools/call_frequency", "tools/failure_frequency"]
    keys += ["rewards/Counter/mean"] if config.environment_factory else []
    assert_matches(ours.trace, [{key: line[key] for key in keys} for line in history], gradients)
    assert all(0 < line["tools/failure_frequency"] < 1 for line in history)
    # Some episode ends in a call whose result was rolled back, or never asked for.
    assert any("tool_calls" in each.transcript.messages[-1] for each in ours.episodes)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["tools", "tools and an environment"])
def test_gradients_equal_float64_in_every_layout(case, scenario):
    scenario(case).assert_layouts_agree(scenario(case).assert_equals_float64())
