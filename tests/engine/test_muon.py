"""Muon's updates against torch's, NVIDIA's and a float64 formula, all on whole Hugging Face tensors."""

import math
import re
from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

from swift_megatron.config import parse_train_args
from swift_megatron.engine.muon import optimizer
from swift_megatron.engine.muon.matrices import Matrix
from swift_megatron.engine.muon.newton_schulz import orthogonalise
from swift_megatron.engine.muon.plan import Piece, plan_rounds
from tests.checkpoint import support as checkpoints
from tests.checkpoint.test_resume import check_resumes
from tests.support import emulator
from tests.support.ranks import run_ranks
from tests.support.training import (
    assert_same_tensors,
    make_config,
    ranks_needed,
    start_trainer,
    trace_on_rank,
    train,
    weights_of,
)
from tests.verify.support import compared, run_verify

medium, slow = pytest.mark.medium, pytest.mark.slow
LORA = {"tuner_type": "lora", "lora_rank": 4}
MUON = {
    "optimizer": "dist_muon",
    "muon_coefficient_type": "simple",
    "muon_fp32_matmul_prec": "highest",
    "muon_lr": 4e-3,
    "weight_decay": 0.5,
    "clip_grad": 0.3,
    "micro_batch_size": 4,
}
# Five steps multiply a small singular value by 485, and so also fp32's rounding of a gradient of low rank.
TOLERANCE = 1e-3
# The singular values that emerging-optimizers 0.3.0 makes of 1, 0.1 and 0.001 in fp32, after so many steps.
NVIDIA = [
    ("simple", 3, [0.71532, 0.70972, 0.04066]),
    ("simple", 11, [0.72543, 0.71049, 0.69767]),
    ("quintic", 3, [1.24054, 0.57288, 0.06006]),
    ("quintic", 11, [0.14201, 0.07275, 0.14974]),
    ("polar_express", 3, [0.74694, 1.59065, 0.12969]),
    ("polar_express", 11, [1.0, 1.0, 1.0]),
    ("cans", 3, [1.85951, 1.51011, 0.13953]),
    ("cans", 11, [1.03275, 1.02229, 1.02198]),
    ("aol", 3, [-0.95073, 0.8991, 0.03804]),
    ("aol", 11, [-0.9666, 0.94027, -0.92984]),
    ("deepseekv4", 3, [0.71532, 0.70972, 0.04066]),
    ("deepseekv4", 11, [1.0, 1.0, 1.0]),
]


@pytest.mark.parametrize(("coefficient_type", "steps", "expected"), NVIDIA)
def test_the_iteration_is_nvidias_for_wide_and_tall_matrices(coefficient_type, steps, expected):
    torch.manual_seed(0)
    left, right = (torch.linalg.qr(torch.randn(2, size, 3))[0] for size in (3, 7))
    given, wanted = (left * torch.tensor(values) @ right.mT for values in ([1, 0.1, 0.001], expected))
    for form in (torch.clone, lambda stack: stack.mT.contiguous()):
        actual = orthogonalise(form(given), coefficient_type, steps, "highest")
        torch.testing.assert_close(actual, form(wanted), atol=2e-3, rtol=0)


def test_a_gradient_of_zero_gives_no_update():
    assert not orthogonalise(torch.zeros(1, 3, 4), "quintic", 5, "medium").any()


def orthogonal_update(matrix, config):
    """By the singular values, where the trainer multiplies matrices."""
    left, values, right = torch.linalg.svd(matrix, full_matrices=False)
    values = values / values.norm(dim=-1, keepdim=True).clamp(min=1e-7)
    for _ in range(config.muon_num_ns_steps):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    rows, columns = matrix.shape[-2:]
    scale = {"spectral": max(rows, columns), "unit_rms_norm": rows / columns, "shape_scaling": max(1, rows / columns)}
    return left * values[..., None, :] @ right * scale[config.muon_scale_mode] ** 0.5 * config.muon_extra_scale_factor


def is_matrix(name):
    others = r"embed_tokens|wte|wpe|(lm_head|score)\.weight|norm|ln_|bias|conv1d|A_log|sinks|scale|scalar|magnitude"
    return not re.search(others, name)


def matrix_updates(directions, config):
    updates = {}
    for name, direction in directions.items():
        if not config.muon_split_qkv and re.search(r"\.[qkv]_proj\.weight", name):
            names = [re.sub(r"\.[qkv]_proj", f".{letter}_proj", name) for letter in "qkv"]
            joined = orthogonal_update(torch.cat([directions[each] for each in names]), config)
            updates[name] = joined.split([len(directions[each]) for each in names])[names.index(name)]
            continue
        # The proportions of the projections that the tiny models' files fuse.
        fused = {"qkv_proj": (2, 1, 1), "gate_up_proj": (1, 1), "in_proj_qkv": (32, 32, 48)}
        parts = fused.get(name.split(".")[-2], (1,))
        sections = direction.split([len(direction) * part // sum(parts) for part in parts])
        updates[name] = torch.cat([orthogonal_update(section, config) for section in sections])
    return updates


def replayed(trace, config, role="", speed=1, rates=None):
    """How far the formula in float64, with torch's AdamW beside it, moves the weights from the trainer's gradients."""
    own = [name for name in trace.gradients[0] if name.startswith("critic.") == bool(role)]
    weights = {name: trace.initial[name].double() for name in own}
    momenta = {name: torch.zeros_like(weights[name]) for name in own if is_matrix(name)}
    groups = [
        {"params": [weights[name]], "weight_decay": config.weight_decay * (weights[name].dim() > 1)}
        for name in own
        if name not in momenta
    ]
    adam = torch.optim.AdamW(groups or [{"params": []}], betas=(0.9, 0.95), eps=config.adam_eps)
    for step, gradients in enumerate(trace.gradients):
        adam_lr, lr = rates[step] if rates else (config.lr * speed, config.muon_lr * speed)
        for name in own:
            weights[name].grad = gradients[name].double()
        torch.nn.utils.clip_grad_norm_(weights.values(), config.clip_grad)
        beta, directions = config.muon_momentum, {}
        for name in momenta:
            momenta[name] = beta * momenta[name] + weights[name].grad
            directions[name] = weights[name].grad + beta * momenta[name] if config.muon_use_nesterov else momenta[name]
        for name, update in matrix_updates(directions, config).items():
            weights[name] -= lr * (update + config.weight_decay * weights[name])
        for group in adam.param_groups:
            group["lr"] = adam_lr
        adam.step()
    return {name: weights[name] - trace.initial[name] for name in own}


def assert_moved(trace, expected, tolerance=TOLERANCE):
    moved = {name: trace.weights[name].double() - trace.initial[name] for name in expected}
    assert_same_tensors(moved, expected, tolerance)


def traced_in_small_rounds(config):
    optimizer.ROUND_ELEMENTS = 4000
    trainers = []
    trace = trace_on_rank(config, trainers.append)
    model = trainers[0].learners["policy"].model
    return trace, {(shard.name, shard.offset): shard.local.cpu().clone() for shard in model.trainable_shards}


def case(family, *marks, dp=1, **flags):
    words = [family, f"dp{dp}", *(f"{name}={value}" for name, value in flags.items())]
    return pytest.param(family, dp, flags, marks=marks, id="-".join(words))


@pytest.mark.parametrize(
    ("family", "dp", "flags"),
    [
        case(
            "qwen2", medium, tp=2, dp=2, muon_split_qkv=False, muon_use_nesterov=True, muon_scale_mode="unit_rms_norm"
        ),
        case("qwen2_moe", medium, dp=2, etp=2, muon_extra_scale_factor=0.5, muon_momentum=0.7, muon_num_ns_steps=4),
        case("qwen3", slow, tp=2, sp=True, pp=2, vpp=2, muon_scale_mode="shape_scaling"),
        case(
            "llama",
            slow,
            dp=3,
            micro_batch_size=1,
            global_batch_size=6,
            overlap_grad_reduce=True,
            overlap_param_gather=True,
            optimizer="muon",
        ),
        case("phi3", slow, tp=2, cp=2),
        case("deepseek_v3", slow, tp=2, sp=True, dp=2, ep=2),
        case("qwen3_5_moe_text", slow, tp=2, sp=True, ep=2),
        case("qwen3_next", slow, tp=2, sp=True, etp=2),
        case("glm4_moe", slow, pp=2, mtp_num_layers=1, freeze_parameters=["model.layers.0", "model.layers.1"]),
        case("gemma4_text", slow, tp=2),
        case("qwen3_moe", slow, tp=2, sp=True, dp=2, ep=2, etp=2, **LORA),
        case("qwen2", slow, tp=2, use_dora=True, **LORA),
        case("gpt2", slow, dp=2, pp=2),
        case("olmoe", slow, dp=3, micro_batch_size=1, global_batch_size=6),
    ],
)
def test_every_layout_follows_the_formula_on_whole_matrices(family, dp, flags, tiny_model, dataset):
    hosted = {"gpt2": {"num_key_value_heads": 4}, "olmoe": {"num_experts": 4, "num_experts_per_tok": 2}}
    config = make_config("sft", tiny_model(family, **hosted.get(family, {})), dataset("sft"), **MUON | flags)
    traces, held = zip(*run_ranks(ranks_needed(config, dp), traced_in_small_rounds, config), strict=True)
    assert all(line["grad_norm"] > config.clip_grad for line in traces[0].lines)
    assert_moved(traces[0], replayed(traces[0], config))
    first_copies = {}
    for key, shard in (item for shards in held for item in shards.items()):
        assert torch.equal(first_copies.setdefault(key, shard), shard), key


@medium
def test_a_run_follows_torchs_muon_on_transformers_model(tiny_model, dataset, monkeypatch):
    """Nothing of the trainer's is used but its tokens. torch iterates in fp32 here, which allows a close match."""
    flags = {"muon_scale_mode": "shape_scaling", "muon_use_nesterov": True, "muon_lr": 0.02, "global_batch_size": 24}
    config = make_config("sft", tiny_model("qwen2"), dataset("sft"), **MUON | flags)
    trace, sequences = run_ranks(1, traced_with_sequences, config)[0]
    monkeypatch.setattr(torch.Tensor, "bfloat16", lambda tensor: tensor.clone())
    model = AutoModelForCausalLM.from_pretrained(config.model)
    named = dict(model.named_parameters())
    matrices = [tensor for name, tensor in named.items() if is_matrix(name)]
    others = [{"params": [t], "weight_decay": 0.5 * (t.dim() > 1)} for name, t in named.items() if not is_matrix(name)]
    optimizers = [
        torch.optim.Muon(matrices, lr=0.02, weight_decay=0.5, momentum=0.9, nesterov=True),
        torch.optim.AdamW(others, lr=1e-3, betas=(0.9, 0.95), eps=1e-4),
    ]
    ids, labels = (
        torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=padding)
        for rows, padding in zip(zip(*sequences, strict=True), (0, -100), strict=True)
    )
    for line in trace.lines:
        loss = model(ids, labels=labels).loss
        assert line["loss"] == pytest.approx(loss.item(), rel=1e-4)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), config.clip_grad)
        for each in optimizers:
            each.step()
            each.zero_grad()
    assert trace.lines[-1]["loss"] < 0.95 * trace.lines[0]["loss"]
    assert_moved(trace, {name: tensor.detach() - trace.initial[name] for name, tensor in named.items()})


def traced_with_sequences(config):
    sequences = []

    def note_first_step(trainer):
        def prepare_step(batch, original=trainer.prepare_step):
            for sample in batch.samples if not trainer.step else ():
                (completion,) = sample.completions
                prompt, tokens = torch.tensor(sample.prompt).long(), torch.tensor(completion.tokens).long()
                labels = tokens.masked_fill(torch.tensor(completion.weights) == 0, -100)
                sequences.append((torch.cat([prompt, tokens]), torch.cat([torch.full_like(prompt, -100), labels])))
            return original(batch)

        trainer.prepare_step = prepare_step

    return trace_on_rank(config, note_first_step), sequences


@slow
def test_matrices_and_the_rest_each_decay_between_their_own_rates(tiny_model, dataset):
    flags = {"lr_decay_style": "linear", "lr_decay_iters": 2, "min_lr": 2e-4, "muon_min_lr": 3e-3}
    config = make_config("sft", tiny_model(), dataset("sft"), **MUON | flags)
    trace = train(config)
    assert_moved(trace, replayed(trace, config, rates=[(1e-3, 4e-3), (6e-4, 3.5e-3), (2e-4, 3e-3)]))


@slow
def test_a_critics_matrices_keep_the_ratio_of_critic_lr(tiny_model, dataset):
    config = make_config("ppo", tiny_model(), dataset("ppo"), critic_lr=2e-3, **MUON)
    trace = train(config)
    assert_moved(trace, replayed(trace, config) | replayed(trace, config, "critic", speed=2))


def first_fp16_update(config):
    """The norms of the gradient and of the momentum, in the update that follows an overflow."""
    trainer = start_trainer(config)
    learner, before = trainer.learners["policy"], weights_of(trainer)
    update = learner.update

    def overflowing(step):
        learner.model.trainable_shards[0].parameter.main_grad.fill_(math.inf)
        return update(step)

    learner.update = overflowing
    assert trainer.train_step().grad_norm is None
    assert not any(momentum.any() for momentum in learner.muon.momenta.values())
    checkpoints.assert_identical(weights_of(trainer), before)
    learner.update = update
    assert learner.loss_scale != 1
    norm = trainer.train_step().grad_norm
    return norm, math.hypot(*(float(momentum.norm()) for momentum in learner.muon.momenta.values()))


@slow
def test_fp16_skips_an_overflow_and_averages_unscaled_gradients(tiny_model, dataset):
    flags = MUON | LORA | {"torch_dtype": "float16", "clip_grad": 0}
    norm, momentum = run_ranks(1, first_fp16_update, make_config("sft", tiny_model(), dataset("sft"), **flags))[0]
    assert momentum == pytest.approx(0.1 * norm, rel=1e-4)


@medium
@pytest.mark.gpu
@pytest.mark.parametrize(
    ("precision", "dp", "tolerance"),
    # The iteration magnifies the rounding of bf16 and TF32 where a gradient has small singular values.
    [("highest", 2, TOLERANCE), pytest.param("high", 1, 0.05, marks=slow), pytest.param("medium", 1, 0.1, marks=slow)],
)
def test_cuda_follows_the_formula(precision, dp, tolerance, tiny_model, dataset):
    flags = MUON | {"muon_fp32_matmul_prec": precision, "global_batch_size": 24}
    config = make_config("sft", tiny_model("qwen2", **checkpoints.SMALL), dataset("sft"), **flags)
    trace = train(config, dp, cuda=True)
    assert_moved(trace, replayed(trace, config), tolerance)


def cost_of_a_step(config):
    trainer = start_trainer(config)
    trainer.train_step()
    muon, batches = trainer.learners["policy"].muon, []
    optimizer.orthogonalise = lambda stack, *rest: batches.append(stack.shape) or orthogonalise(stack, *rest)
    with emulator.counting() as counts, torch.no_grad():
        muon.step({"llm": 1e-3})
    return counts.syncs.total(), batches, sum(momentum.numel() for momentum in muon.momenta.values())


@slow
@pytest.mark.gpu
def test_ranks_share_state_and_work_in_batches_and_never_wait_for_the_device(tiny_model, dataset):
    config = make_config("sft", tiny_model("qwen2"), dataset("sft"), torch_dtype="bfloat16", optimizer="dist_muon")
    syncs, batches, state = zip(*run_ranks(2, cost_of_a_step, config, cuda="emulated"), strict=True)
    work = [sum(map(math.prod, shapes)) for shapes in batches]
    total = 4 * 32 * (32 + 16 + 16 + 32 + 3 * 48)
    assert syncs == (0, 0)
    assert sum(work) == sum(state) == total
    assert max(*work, *state) < 0.6 * total
    assert list(map(len, batches)) == [4, 4]


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(1, 4), st.lists(st.sets(st.integers(0, 3), min_size=1), min_size=1, max_size=3))))
def test_a_plan_reads_each_piece_once_and_updates_each_copy_within_its_limit(matrices):
    held = [[] for _ in range(4)]
    for index, (columns, holders_of_rows) in enumerate(matrices):
        for row, holders in enumerate(holders_of_rows):
            for rank in holders:
                held[rank].append(Piece(Matrix(len(holders_of_rows), columns, str(index)), row, 0, 1, columns))
    copies = Counter((rank, piece) for rank, pieces in enumerate(held) for piece in pieces)
    rounds = plan_rounds(held, 12)
    routes = [route for each in rounds for route in each.routes]
    assert Counter((route.holder, route.piece) for route in routes) == copies
    assert Counter(route.piece for route in routes if route.read) == Counter({piece for _, piece in copies})
    assert all(route.holder == route.owner for route in routes if route.read and (route.owner, route.piece) in copies)
    turns = {(route.piece.matrix, at, route.owner) for at, each in enumerate(rounds) for route in each.routes}
    assert len(turns) == len(matrices)
    work = Counter()
    for matrix, *turn in turns:
        work[*turn] += matrix.elements
    assert max(work.values(), default=0) <= 12


@medium
def test_a_stopped_run_ends_bit_identical(tiny_model, dataset, tmp_path):
    model, rows = tiny_model("qwen2_moe", **checkpoints.SMALL), dataset("sft", 20)
    flags = {"optimizer": "dist_muon", "torch_dtype": "bfloat16", "micro_batch_size": 4}
    whole = check_resumes(
        lambda folder: checkpoints.resumable("sft", model, rows, folder, **flags), tmp_path, [(3,)], 2
    )
    slots = {}
    for _, slot, name in (key.split("/") for key in checkpoints.stored_tensors(whole / "checkpoint-6")):
        slots.setdefault(name, set()).add(slot)
    for name, stored in slots.items():
        assert stored - {"weights", "master"} == ({"momentum_buffer"} if is_matrix(name) else {"exp_avg", "exp_avg_sq"})


@slow
def test_the_layout_may_change_at_each_resume_but_not_the_optimizer(tiny_model, dataset, tmp_path):
    model, rows = tiny_model("qwen2_moe", **checkpoints.SMALL), dataset("sft", 20)

    def command(folder, **flags):
        return checkpoints.resumable("sft", model, rows, tmp_path / folder, **MUON | {"muon_lr": 1e-3} | flags)

    whole = checkpoints.run(command("whole"))
    checkpoints.run(command("broken", tp=2, sp=True, etp=2), 2)
    (error,) = checkpoints.errors_of(command("broken", optimizer="adam"))
    assert "--optimizer dist_muon, and cannot resume with adam" in error and "--no_load_optim true" in error
    checkpoints.run(command("broken", ep=2, optimizer="muon"), 4, dp=2)
    broken = checkpoints.run(command("broken", pp=2))
    assert_same_tensors(*(checkpoints.stored_tensors(each / "checkpoint-6") for each in (broken, whole)), TOLERANCE)


@slow
def test_verify_checks_the_update(tiny_model, dataset):
    config = make_config("sft", tiny_model(**checkpoints.SMALL), dataset("sft"), tp=2, optimizer="muon")
    verdict = run_verify(config)
    assert verdict.passed, verdict.conclusion()
    assert any(quantity == "update" for quantity, _ in compared(verdict))


def test_flags_that_cannot_apply_as_written_say_so():
    flags = "--model m --dataset d --muon_tp_mode blockwise --use_distributed_optimizer false --muon_lr 0.1"
    for optimizer_name, outcomes in (
        ("muon", ["translated", "translated", "honoured"]),
        ("adam", ["translated", "honoured", "no effect"]),
    ):
        parsed = parse_train_args("sft", [*flags.split(), "--optimizer", optimizer_name])
        assert [each.outcome for each in parsed.resolutions[2:5]] == outcomes
