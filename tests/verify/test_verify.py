import io
import os
import subprocess
import sys

import pytest
from rich.console import Console

from swift_megatron.cli.main import main
from swift_megatron.verify.differences import Difference
from swift_megatron.verify.verdict import Verdict
from tests.support.training import make_config
from tests.verify.support import assert_agrees, compared, run_verify

LORA = {"tuner_type": "lora", "lora_dropout": 0.3}
slow = pytest.mark.slow

# Each fault shows only with several ranks, as a fault of a layout does.
FAULT = """
import torch.distributed as dist
from swift_megatron.engine.learner import Learner
from swift_megatron.models.layers.attention import SelfAttention

def on_several_ranks(owner, name, change):
    original = getattr(owner, name)
    def wrapper(self, *args, **kwargs):
        result = original(self, *args, **kwargs)
        return change(self, result) if dist.get_world_size() > 1 else result
    setattr(owner, name, wrapper)
"""
WRONG_BACKWARD = """
def change(self, result):
    if self.layer == 2 and result[0].requires_grad:
        result[0].register_hook(lambda grad: 1.01 * grad)
    return result
on_several_ranks(SelfAttention, "forward", change)
"""
WRONG_UPDATE = """
def change(self, result):
    for shard in self.model.shards:
        if shard.name == "model.layers.1.mlp.down_proj.weight":
            shard.local.add_(1e-5)
    return result
on_several_ranks(Learner, "update", change)
"""
WRONG_EVERYWHERE = """
from swift_megatron.models.layers import decoder_layer as layers
exact = layers.rms_norm
layers.rms_norm = lambda hidden, weight, eps: exact(hidden, weight, 1e-3)
"""


def plugin(tmp_path, fault):
    path = tmp_path / "fault.py"
    path.write_text(FAULT + fault)
    return [str(path)]


@pytest.mark.medium
def test_a_cut_model_with_dropout_agrees_and_leaves_no_output(tiny_model, dataset, tmp_path):
    model = tiny_model("mistral", attention_dropout=0.2)
    flags = {"pp": 2, "decoder_first_pipeline_num_layers": 3, "output_dir": str(tmp_path / "out")}
    verdict = run_verify(make_config("dpo", model, dataset("dpo"), global_batch_size=4, **flags, **LORA), layers=2)
    assert_agrees(verdict)
    quantities = ("log-probs", "loss", "gradients", "grad_norm")
    runs = ("one rank", "transformers")
    assert compared(verdict) == {(quantity, run) for quantity in quantities for run in runs} | {("update", "one rank")}
    names = {name for difference in verdict.differences for name in difference.errors if name}
    assert {name.split(".")[4] for name in names} == {"0", "1"}
    assert "Dropout is off" in verdict.notes[0] and "evenly" in verdict.notes[1]
    assert not (tmp_path / "out").exists()


def test_a_wrong_backward_pass_fails_and_names_the_tensor_nearest_to_it(tiny_model, dataset, tmp_path):
    flags = {"tp": 2, "global_batch_size": 2, "external_plugins": plugin(tmp_path, WRONG_BACKWARD)}
    verdict = run_verify(make_config("sft", tiny_model(), dataset("sft"), **flags), steps=1)
    assert not verdict.passed
    first, tensor = verdict.conclusion()
    assert "the gradients of step 1, against one rank" in first
    assert "model.layers.2.self_attn.o_proj.weight, by 1.0e-02" in tensor


@pytest.mark.medium
def test_the_padding_token_gets_no_input_gradient_as_in_transformers(tiny_model, dataset):
    config = make_config("sft", tiny_model(pad_token_id=2), dataset("sft"), tp=2, sp=True, micro_batch_size=8)
    assert_agrees(run_verify(config))


@slow
def test_a_wrong_update_fails_though_the_gradients_agree(tiny_model, dataset, tmp_path):
    flags = {"pp": 2, "external_plugins": plugin(tmp_path, WRONG_UPDATE)}
    first, tensor = run_verify(make_config("sft", tiny_model(), dataset("sft"), **flags)).conclusion()
    assert "the update of step 1" in first
    assert "model.layers.1.mlp.down_proj.weight" in tensor and "(1 of" in tensor


@slow
def test_a_fault_that_every_layout_shares_is_caught_by_transformers(tiny_model, dataset, tmp_path):
    flags = {"tp": 2, "external_plugins": plugin(tmp_path, WRONG_EVERYWHERE)}
    verdict = run_verify(make_config("sft", tiny_model(), dataset("sft"), **flags), steps=1)
    assert {difference.against for difference in verdict.differences if difference.failures} == {"transformers"}
    assert "the log-probs of step 1" in verdict.conclusion()[0]


MOE_LOSSES = {"moe_aux_loss_coeff": 0.1, "moe_z_loss_coeff": 0.01}
OVERLAP = {"overlap_grad_reduce": True, "overlap_param_gather": True}
CASES = {
    "sft-adam": ("sft", "qwen3", 2, {"adam_eps": 1e-8, **OVERLAP}),
    "sft-moe": ("sft", "qwen2_moe", 2, {"ep": 2, **MOE_LOSSES}),
    "sft-lora-moe": ("sft", "mixtral", 2, {"ep": 2, "target_modules": ["all-linear", "all-router"], **LORA}),
    "sft-new-tokens": ("sft", "llama", 1, {"tp": 2, "new_special_tokens": [f"<t{n}>" for n in range(6)]}),
    "dpo-precomputed": ("dpo", "qwen2", 1, {"cp": 2, "precompute_ref_log_probs": True}),
    "dpo-inline-head": (
        "dpo",
        "llama",
        1,
        {"tp": 2, "reference_pass": "inline", "target_modules": ["lm_head"], **LORA},
    ),
    "kto": ("kto", "llama", 1, {"pp": 2, "vpp": 2, "modules_to_save": ["embed_tokens"], **LORA}),
    "kto-inline": ("kto", "llama", 2, {"reference_pass": "inline", "max_tokens_per_microbatch": 64, "lr": 1e-2}),
    "orpo": ("orpo", "qwen3_moe", 1, {"tp": 2, "sp": True}),
    "simpo-lora": ("simpo", "llama", 1, {"cp": 2, **LORA}),
    "cpo": ("cpo", "llama", 1, {"pp": 2, "packing": True, "packing_length": 96}),
    "rm": ("rm", "llama", 1, {"pp": 2}),
    "rm-lora": ("rm", "qwen2_moe", 1, {"tp": 2, "sp": True, **MOE_LOSSES, **LORA}),
    "grpo": ("grpo", "llama", 1, {"tp": 2, "num_iterations": 2, "entropy_coef": 0.01}),
    "grpo-gemma": ("grpo", "gemma3_text", 1, {"tp": 2, "sp": True}),
    "rm-gemma": ("rm", "gemma3_text", 1, {"pp": 2}),
    "grpo-lora": ("grpo", "qwen2", 2, LORA),
    "ppo": ("ppo", "llama", 1, {"pp": 2, "num_ppo_epochs": 2}),
    "ppo-lora": ("ppo", "llama", 1, {"tp": 2, "num_ppo_epochs": 1, **LORA}),
}


@pytest.mark.parametrize("case", [name if name == "ppo" else pytest.param(name, marks=slow) for name in CASES])
@pytest.mark.medium
def test_every_task_agrees(case, tiny_model, dataset):
    task, family, dp, flags = CASES[case]
    verdict = run_verify(make_config(task, tiny_model(family), dataset(task), **flags), dp, steps=3, layers=None)
    assert_agrees(verdict)
    if task == "ppo":
        assert {("critic/values", "transformers"), ("critic/gradients", "transformers")} <= compared(verdict)


@slow
def test_a_starting_adapter_and_another_reference_are_read_from_their_files(tiny_model, dataset, tmp_path):
    import peft
    import transformers

    lora = peft.LoraConfig(target_modules=["q_proj", "down_proj"], lora_dropout=0.2, init_lora_weights=False)
    peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(tiny_model()), lora).save_pretrained(tmp_path)
    flags = {"adapters": [str(tmp_path)], "ref_model": str(tiny_model(seed=1)), "ref_adapters": [str(tmp_path)]}
    assert_agrees(run_verify(make_config("dpo", tiny_model(), dataset("dpo"), tp=2, **flags)))


@slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_passes_within_its_own_limits(dtype, tiny_model, dataset):
    verdict = run_verify(make_config("dpo", tiny_model(), dataset("dpo"), tp=2, torch_dtype=dtype), steps=3)
    assert verdict.passed, verdict.conclusion()
    assert max(difference.worst[1] for difference in verdict.differences) > 1e-4


@slow
def test_equal_rewards_are_replaced_so_that_there_is_a_gradient(tiny_model, dataset):
    verdict = run_verify(make_config("grpo", tiny_model(), dataset("grpo"), reward_funcs=["format"]))
    assert_agrees(verdict)
    assert any("random rewards" in note for note in verdict.notes)


@slow
def test_the_command_exits_1_and_prints_the_table(tiny_model, dataset, tmp_path):
    command = ["verify", "--verify_steps", "1", "NPROC_PER_NODE=2", "megatron", "sft", "--model", tiny_model()]
    command += ["--dataset", dataset("sft"), "--tensor_model_parallel_size", "2"]
    command += ["--external_plugins", *plugin(tmp_path, WRONG_BACKWARD)]
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    done = subprocess.run(
        [sys.executable, "-m", "swift_megatron", *command],
        cwd=tmp_path,
        env=os.environ | {"TMPDIR": str(scratch)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1, done.stderr
    assert "vs transformers" in done.stdout and "model.layers.2.self_attn.o_proj.weight, by" in done.stdout
    assert not (tmp_path / "megatron_output").exists() and not list(scratch.iterdir())


def test_a_nan_fails_and_a_run_without_gradients_does_not_pass():
    broken = Verdict("TP2", "float32", [Difference(1, "gradients", "one rank", {"[b]": float("nan")}, 1e-3)], True, [])
    console = Console(file=io.StringIO(), width=200)
    broken.show(console)
    assert not broken.passed and "disagrees is [b], by nan" in console.file.getvalue()
    idle = Verdict("TP2", "float32", [Difference(1, "gradients", "one rank", {"a": 0.0}, 1e-3)], False, [])
    assert not idle.passed and idle.conclusion()[0].startswith("INCONCLUSIVE")


@pytest.mark.parametrize("words", [["--verify_steps", "0", "sft"], ["--verify_slack", "nan", "sft"], ["--model", "x"]])
def test_a_bad_option_exits_2_with_one_line(words, capsys):
    assert main(["verify", *words]) == 2
    assert capsys.readouterr().err.count("\n") == 1
