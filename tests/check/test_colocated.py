"""A vLLM engine in the trainer's GPUs."""

import pytest

from swift_megatron.check.fitting import fitting_layouts
from swift_megatron.engine.activation_bound import activation_bound
from swift_megatron.errors import ConfigError
from swift_megatron.rollout.engines.vllm.memory import GpuMemory, choose_share
from tests.check.support import GIB, QWEN3_32B, SHALLOW, config_folder, plan_of, shown_by_check, suggestions

GRPO = "rlhf --rlhf_type grpo --reward_funcs format --use_vllm true --max_length 512 --global_batch_size 64"
LORA = f"--gpus 8 --gpu_memory 80 {GRPO} --tuner_type lora"
OFFLOAD = "--offload_model true --offload_optimizer true"


@pytest.fixture
def model(tmp_path):
    return config_folder(QWEN3_32B, tmp_path / "32b")


def stage_of(flags, model, gpu_gib=80):
    plan = plan_of(f"{GRPO} {flags}", model, gpu_gib=gpu_gib)
    return plan, plan.memory.stages(plan.config, plan.layout)[0]


@pytest.mark.medium
@pytest.mark.parametrize("flags", ["", "--sleep_level 1", "--sleep_level 2", f"--sleep_level 2 {OFFLOAD}"])
def test_two_copies_of_a_32b_model_never_fit_one_gpu_and_the_suggestion_does(flags, model, capsys):
    """Even a trainer that offloads everything holds the policy while the engine's weights arrive."""
    command = f"{LORA} --recompute_granularity full {flags}"
    shown = shown_by_check(command, model, capsys)
    assert "8 x GPU, DP8" in shown and "vLLM's weights 61.02" in shown and "This does not fit in 80 GiB" in shown
    assert "This fits in 80 GiB" in shown_by_check(f"{command} {suggestions(shown)[0]}", model, capsys)


@pytest.mark.medium
@pytest.mark.parametrize("level", [0, 1])
def test_a_share_below_the_engines_weights_does_not_fit_however_small_the_trainer(level, model, capsys):
    command = f"{LORA} --tensor_model_parallel_size 8 --vllm_gpu_memory_utilization 0.3 --sleep_level {level}"
    shown = shown_by_check(command, model, capsys)
    assert "not fit in 80 GiB: --vllm_gpu_memory_utilization 0.3 gives vLLM 24.0 GiB, and it needs 61.0 GiB" in shown
    shown = shown_by_check(f"{command} --vllm_tensor_parallel_size 4", model, capsys)
    assert "This fits in 80 GiB" in shown and "vLLM's weights 15.26" in shown and "vLLM's cache 8.74" in shown


@pytest.mark.medium
def test_a_suggested_engine_holds_its_part_of_a_rollout_and_drops_a_share_that_is_too_small(model):
    plan = plan_of(f"{GRPO} --tuner_type lora --vllm_gpu_memory_utilization 0.05", model)
    fits = fitting_layouts(plan.config, plan.memory, 8)
    assert len(fits) == 5
    for fit in fits:
        assert fit.flags["vllm_gpu_memory_utilization"] is None
        assert fit.vllm_sequences >= 8 * fit.flags.get("vllm_tensor_parallel_size", 1)


def test_each_phase_holds_what_is_awake_and_not_offloaded(tmp_path):
    model = config_folder(SHALLOW, tmp_path / "model")

    def phases(flags):
        vllm = stage_of(f"--vllm_gpu_memory_utilization 0.25 {flags}", model)[1].vllm
        return vllm.training, vllm.syncing, vllm.sampling, vllm.offloaded

    _, own = stage_of("", model)
    weights, share, sync = own.vllm.weights, 20 * GIB, 2 * 151936 * 5120 * 2
    assert weights == own.reference > 0
    bare = own.process + own.weights + own.reference + own.gradients
    rest, step = bare + own.optimizer, own.activations
    assert phases("") == (rest + step + share, rest + sync + share, rest + share, 0)
    assert phases("--sleep_level 1") == (rest + step, rest + sync + weights, rest + share, weights)
    assert phases("--sleep_level 2 --offload_optimizer true") == (
        rest + step,
        bare + sync + weights,
        bare + share,
        own.optimizer,
    )
    assert phases(f"--sleep_level 2 {OFFLOAD}") == (
        rest + step,
        own.process + own.weights + sync + weights,
        own.process + share,
        own.weights + own.reference + own.optimizer,
    )
    assert phases(OFFLOAD)[0] == rest + step + share


def test_the_least_cache_holds_one_sequence_of_the_engines_context(tmp_path):
    model = config_folder(SHALLOW, tmp_path / "model")
    short, long = (stage_of(f"--vllm_max_model_len {n} --vllm_tensor_parallel_size 2", model)[1] for n in (1024, 9024))
    # Layers, keys and values, a rank's heads, their size, and bytes.
    assert long.vllm.cache - short.vllm.cache == 8000 * 4 * 2 * 4 * 128 * 2


@pytest.mark.parametrize(("gpu_gib", "starts"), [(40, False), (80, True)])
def test_the_default_share_is_the_one_that_the_run_would_choose(gpu_gib, starts, tmp_path):
    plan, own = stage_of("--micro_batch_size 8", config_folder(SHALLOW, tmp_path / "model"), gpu_gib)
    held = own.process + own.models + own.gradients + own.optimizer
    growth = activation_bound(plan.memory.models.policy, plan.config, plan.layout, 2, 1024)
    gpus = [GpuMemory(gpu_gib * GIB - held, gpu_gib * GIB, growth)]
    assert plan.memory.fits([own]) == starts
    if starts:
        share = choose_share(plan.config, gpus, own.vllm.weights, report=False)
        assert share == pytest.approx(own.vllm.default_share / (gpu_gib * GIB), abs=0.01)
    else:
        with pytest.raises(ConfigError, match="no room for the engine"):
            choose_share(plan.config, gpus, own.vllm.weights, report=False)


def test_a_server_takes_none_of_the_trainers_memory(tmp_path):
    assert stage_of("--vllm_server_host 127.0.0.1", config_folder(SHALLOW, tmp_path / "model"))[1].vllm is None


def test_an_engine_that_does_not_divide_the_ranks_is_refused(tmp_path, capsys):
    command = f"--gpus 8 {GRPO} --vllm_tensor_parallel_size 3"
    assert "3 does not divide the 8" in shown_by_check(command, config_folder(SHALLOW, tmp_path / "model"), capsys, 2)
