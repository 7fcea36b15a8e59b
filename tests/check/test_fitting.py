"""The layouts that `megatron check` suggests, and the step times by which it ranks them."""

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from swift_megatron.check.fitting import fitting_layouts, savings
from swift_megatron.check.step_time import StepTimer
from swift_megatron.config.wording import as_typed
from swift_megatron.errors import ConfigError
from swift_megatron.parallel.layout import Layout
from tests.check.support import QWEN3_32B, SHALLOW, SHALLOW_MOE, config_folder, plan_of, shown_by_check

GRPO = {"rlhf_type": "grpo", "reward_funcs": "format", "use_vllm": True}


def _any_of(*choices):
    return st.sampled_from([{}, *choices])


def _joined(*parts):
    return st.tuples(*parts).map(lambda chosen: {name: value for part in chosen for name, value in part.items()})


FULL = {"recompute_granularity": "full"}
TRAINING = _joined(
    _any_of({"tensor_model_parallel_size": 2, "sequence_parallel": True}, {"tensor_model_parallel_size": 4}),
    _any_of(
        {"pipeline_model_parallel_size": 2},
        {"pipeline_model_parallel_size": 2, "virtual_pipeline_model_parallel_size": 2},
        {"context_parallel_size": 2},
    ),
    _any_of(
        FULL,
        FULL | {"recompute_method": "uniform", "recompute_num_layers": 1},
        FULL | {"recompute_num_layers": 2},
        FULL | {"recompute_method": "block"},
        {"recompute_granularity": "none"},
    ),
    _any_of({"tuner_type": "lora"}, {"optimizer": "muon"}, {"optimizer_cpu_offload": True}),
    _any_of({"micro_batch_size": 2}),
)
SAMPLING = _joined(
    st.just(GRPO),
    _any_of({"sleep_level": 1}, {"sleep_level": 2, "offload_model": True}, {"offload_optimizer": True}),
    _any_of({"vllm_tensor_parallel_size": 2}, {"vllm_gpu_memory_utilization": 0.1}),
)


@pytest.mark.medium
@settings(derandomize=True, max_examples=25, deadline=None, database=None)
@given(TRAINING, st.just({}) | SAMPLING, st.sampled_from([SHALLOW, SHALLOW_MOE]), st.sampled_from([12, 20, 40, 80]))
def test_suggestions_fit_are_in_order_and_name_no_flag_that_is_set(tmp_path_factory, training, sampling, keys, gpu_gib):
    model = config_folder(keys, tmp_path_factory.mktemp("model"))

    def plan_with(flags):
        words = " ".join(f"--{name} {as_typed(value)}" for name, value in flags.items() if value is not None)
        command = f"{'rlhf' if sampling else 'sft'} --max_length 8192 --global_batch_size 64 {words}"
        return plan_of(command, model, gpu_gib=gpu_gib)

    flags = training | sampling
    try:
        plan = plan_with(flags)
    except ConfigError:
        assume(False)
    fits = fitting_layouts(plan.config, plan.memory, 8)
    assert [fit.seconds for fit in fits] == sorted(fit.seconds for fit in fits)
    assert len({fit.layout for fit in fits}) == len(fits)
    if isinstance(plan.layout, Layout) and plan.memory.fits(plan.memory.stages(plan.config, plan.layout)):
        assert fits
    for changes in [fit.flags for fit in fits] + savings(plan.config):
        for name, value in changes.items():
            assert value != getattr(plan.config, name) and (value is not None or name in flags)
    for fit in fits:
        changed = plan_with(flags | fit.flags)
        stages = changed.memory.stages(changed.config, changed.layout)
        assert changed.layout == fit.layout and changed.memory.fits(stages)
        assert max(stage.peak for stage in stages) == fit.peak


def test_the_advice_when_nothing_fits_leaves_out_what_is_set_or_would_be_refused(tmp_path, capsys):
    def advice(flags):
        command = f"--gpu_memory 4 sft --max_length 8 {flags}"
        return shown_by_check(command, config_folder(SHALLOW, tmp_path / "model"), capsys).partition("None, even")[2]

    assert "--tuner_type lora, --optimizer_cpu_offload true or" in advice("")
    assert "GPUs, --micro_batch_size 1 or" in advice("--tuner_type lora --micro_batch_size 2")
    assert "GPUs, --tuner_type lora or" in advice("--optimizer muon")


def step_time(flags, keys, folder, gpus=8):
    plan = plan_of(f"sft --max_length 4096 --global_batch_size 64 {flags}", config_folder(keys, folder), gpus)
    return StepTimer(plan.memory, plan.config).step(plan.config, plan.layout)


def test_one_gpu_takes_six_flops_for_each_weight_and_token_and_recompute_a_third_more(tmp_path):
    plain, again = (step_time(f"--recompute_granularity {kind}", QWEN3_32B, tmp_path, 1) for kind in ("none", "full"))
    layers = 64 * 5120 * (2 * 8192 + 2 * 1024 + 3 * 25600)
    # A causal query sees half of the keys, for its scores and for its values.
    attention = 64 * 8192 * 4096
    seconds = 64 * 4096 * 2 / (0.5 * 989e12)
    assert plain.total == pytest.approx(3 * (layers + attention + 151936 * 5120) * seconds, rel=1e-3)
    assert again.total - plain.total == pytest.approx((layers + attention) * seconds, rel=1e-3)


def test_the_bubble_follows_the_stages_the_micro_batches_and_interleaving(tmp_path):
    for flags, share in [("", 3 / 32), ("--virtual_pipeline_model_parallel_size 2", 3 / 64)]:
        time = step_time(f"--pipeline_model_parallel_size 4 --tuner_type lora {flags}", QWEN3_32B, tmp_path)
        assert time.bubble / (time.total - time.bubble) == pytest.approx(share, rel=0.01)


def test_communication_grows_with_the_split_and_beyond_a_node(tmp_path):
    def communication(flags, keys=SHALLOW, gpus=8):
        return step_time(flags, keys, tmp_path, gpus).communication

    tensor = [communication(f"--tuner_type lora --tensor_model_parallel_size {size}") for size in (1, 2, 8)]
    assert 0 < 10 * tensor[0] < tensor[1] < tensor[2] / 4
    near, far = (communication(f"--tuner_type lora --expert_model_parallel_size {n}", SHALLOW_MOE, 16) for n in (8, 16))
    assert 3 * near < far
    assert communication("--overlap_grad_reduce true") < communication("")


@pytest.mark.medium
def test_a_model_that_fits_whole_is_not_split_and_the_times_are_called_estimates(tmp_path, capsys):
    command = "--gpus 8 --gpu_memory 80 sft --max_length 2048 --tuner_type lora --tensor_model_parallel_size 8"
    shown = shown_by_check(command, config_folder(SHALLOW, tmp_path / "model"), capsys)
    assert "Step times are estimates" in shown and "Estimated s" in shown
    assert shown.partition("Flags to change")[2].splitlines()[2].startswith(" DP8 ")
