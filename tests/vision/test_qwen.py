"""What only Qwen's models have: a rope over three axes, deepstack, and multi-token prediction beside images."""

import dataclasses
import functools
import json

import numpy as np
import pytest
import torch

from swift_megatron.data.images.processor import image_processor_of
from swift_megatron.errors import ConfigError
from swift_megatron.tasks.setup import Setup
from swift_megatron.types import Completion, Fork, Sample
from tests.cuda.support import BF16
from tests.cuda.test_counts import syncs_of_a_whole_step
from tests.engine.forks import separate_sequences, train_on
from tests.models.files.support import republished, stored
from tests.models.support import run
from tests.mtp.oracle import WithMtp
from tests.support.ranks import run_ranks
from tests.support.training import TOLERANCE, assert_same_tensors, make_config, train
from tests.vision.support import Oracle, draw_image
from tests.vision.test_families import stacked

UNFROZEN = {"freeze_vit": False, "freeze_aligner": False}
TP2, RECOMPUTED = {"tp": 2, "sp": True}, {"recompute_granularity": "full"}


def episodes(config, folder):
    """Prompts that share a start or an image, forks that each go on with another image, and a row of text."""
    processor = image_processor_of(Setup.prepare(config, 1).tokenizer)
    images = square, wide, tall = tuple(processor.describe(draw_image(folder, seed)) for seed in range(3))
    assert len({each.grid for each in images}) == 3

    def ids(*parts):
        return np.concatenate([getattr(each, "ids", [each]) for each in parts], dtype=np.int32)

    def episode(prompt, first, second=None):
        tokens, forks = first, ()
        if second is not None:
            tokens, forks = np.concatenate([first, second]), (Fork(len(first), len(prompt) + 1),)
        return Sample(0, prompt, (Completion(tokens, (tokens >= 0).astype(np.float32), forks=forks),), images=images)

    return [
        episode(ids(5, 6, wide, 7), ids(8, 9, tall, 7, 10, 11), ids(12, square, 7, 13, 14)),
        episode(ids(5, 6, wide, 7), ids(8, 15, 16)),
        episode(ids(5, 6, tall, 7, wide, 7), ids(8, 9, 10)),
        dataclasses.replace(episode(ids(5, 6, 7), ids(8, 9, 10)), images=()),
        dataclasses.replace(episode(ids(9, 6), ids(8, 9, 10, 11)), images=()),
    ]


def trained_on_episodes(model, rows, folder, **flags):
    """The trace of one step, and its sequences apart. The last micro-batch may have no image."""
    common = {"train_iters": 1, "micro_batch_size": 4}
    samples = episodes(make_config("sft", model, rows, **common), folder)
    trace = train(make_config("sft", model, rows, **common | flags), prepare=functools.partial(train_on, samples))
    return trace, [dataclasses.replace(each, images=samples[0].images) for each in separate_sequences(samples)]


def part_of(name):
    return "aligner" if "merger" in name else "vit" if "visual" in name else "llm"


def stages(layout):
    return {"pp": 2, "pipeline_model_parallel_layout": layout}


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        pytest.param("qwen3_vl", UNFROZEN | RECOMPUTED | {"pp": 2}, marks=pytest.mark.medium, id="deepstack-pp2"),
        *(
            pytest.param(family, flags, marks=pytest.mark.slow, id=name)
            for name, (family, flags) in {
                "deepstack-each_chunk": ("qwen3_vl", UNFROZEN | RECOMPUTED | TP2 | stages("E|t|t|ttL")),
                "deepstack-first_chunk": ("qwen3_vl", UNFROZEN | stages("Ettt|tL")),
                "deepstack-frozen": ("qwen3_vl", RECOMPUTED | {"pp": 2}),
                "deepstack-aligner": ("qwen3_vl", {"freeze_llm": True, "freeze_aligner": False, "pp": 2}),
                "deepstack-ep2": ("qwen3_vl_moe", UNFROZEN | TP2 | {"ep": 2}),
                "windows-cp2": ("qwen2_5_vl", UNFROZEN | {"cp": 2, "cp_comm_type": "a2a"}),
                "recurrent-cp2": ("qwen3_5", UNFROZEN | {"cp": 2}),
                "recurrent-ep2": ("qwen3_5_moe", UNFROZEN | {"ep": 2}),
            }.items()
        ),
    ],
)
def test_a_prefix_tree_with_images_equals_transformers(vision_model, image_dataset, tmp_path, family, flags):
    trace, sequences = trained_on_episodes(vision_model(family), image_dataset(), tmp_path, **flags)
    oracle = Oracle(vision_model(family), family)
    loss = oracle.sft_loss(sequences)
    loss.backward()
    assert trace.lines[0]["loss"] == pytest.approx(loss.item(), rel=TOLERANCE)
    defaults = {"llm": False, "vit": True, "aligner": True}
    frozen = {part: flags.get(f"freeze_{part}", default) for part, default in defaults.items()}
    expected = {name: each for name, each in oracle.gradients().items() if not frozen[part_of(name)]}
    assert_same_tensors(stacked(trace.gradients[0]), expected)


def mtp_losses(oracle, layers, sequences):
    """Of each depth. A state keeps its position when it is joined with a later token's embedding."""
    base, terms = oracle.model.model, [[] for _ in layers]
    for sample in sequences:
        (completion,) = sample.completions
        inputs = oracle.inputs(np.concatenate([sample.prompt, completion.tokens]), sample.images)
        output, ids = base(**inputs, output_hidden_states=True, use_cache=False), inputs["input_ids"]
        positions = base.get_rope_index(ids, inputs["mm_token_type_ids"], inputs.get("image_grid_thw"))[0]
        embedded, hidden = output.hidden_states[0][:, :-1], output.last_hidden_state[:, :-1]
        for depth, (enorm, hnorm, projection, norm, layer) in enumerate(layers, 1):
            hidden = projection(torch.cat([enorm(embedded[:, depth:]), hnorm(hidden[:, :-1])], dim=-1))
            length = hidden.shape[1]
            rotary = base.language_model.rotary_emb(hidden, positions[..., :length])
            mask = torch.full((1, 1, length, length), -torch.inf).triu(1)
            hidden = norm(layer(hidden, attention_mask=mask, position_embeddings=rotary))
            losses = -oracle.model.lm_head(hidden[0]).log_softmax(-1).gather(1, ids[0, depth + 1 :, None])[:, 0]
            terms[depth - 1].append(losses[torch.from_numpy(completion.weights[depth:] != 0)])
    return [torch.cat(each).mean() for each in terms]


@pytest.mark.slow
@pytest.mark.parametrize("layout", [{"cp": 2}, TP2 | {"pp": 2}], ids=["cp2", "tp2-pp2"])
def test_multi_token_prediction_reads_images(vision_model, tiny_model, image_dataset, tmp_path, layout):
    plain, mtp = vision_model("qwen3_5"), WithMtp(tiny_model("qwen3_5_text"), 2)
    layers = [[module.float() for module in each] for each in mtp.layers]
    text = json.loads((plain / "config.json").read_text())["text_config"] | {"mtp_num_hidden_layers": 2}
    model = republished(plain, tmp_path / "model", stored(plain) | mtp.tensors(), text_config=text)
    flags = {"mtp_num_layers": 2, "mtp_loss_scaling_factor": 0.7} | UNFROZEN | layout
    trace, sequences = trained_on_episodes(model, image_dataset(), tmp_path, **flags)
    oracle = Oracle(plain, "qwen3_5")
    further = mtp_losses(oracle, layers, sequences)
    (oracle.sft_loss(sequences) + 0.7 * sum(further) / 2).backward()
    for depth, loss in enumerate(further, 1):
        assert trace.lines[0][f"mtp_{depth}_loss"] == pytest.approx(loss.item(), rel=1e-5)
    own = {name: each.grad for at, module in mtp.modules.items() for name, each in module.named_parameters(at)}
    assert_same_tensors(trace.gradients[0], oracle.gradients() | own)


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl"])
def test_an_image_costs_no_wait_for_the_device(vision_model, image_dataset, tmp_path, family):
    flags = BF16 | UNFROZEN | {"global_batch_size": 4, "save_strategy": "no", "output_dir": str(tmp_path)}
    config = make_config("sft", vision_model(family), image_dataset("sft", (3,)), **flags)
    [[syncs]] = run_ranks(1, syncs_of_a_whole_step, [config], cuda="emulated")
    assert 0 < syncs.total() <= 5, "\n".join(syncs.elements())


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe", "qwen3_vl_moe"])
def test_the_cuda_branch_rounds_like_transformers(vision_model, image_dataset, family):
    """A delta net's norm magnifies bf16's roundings. With every expert chosen, none sends a token elsewhere."""
    # transformers' grouped matmul needs rows of a multiple of 16 bytes.
    options = {
        "qwen3_5_moe": {"num_experts_per_tok": 4},
        "qwen3_vl_moe": {"num_experts_per_tok": 4, "moe_intermediate_size": 24},
    }
    model = vision_model(family, **options.get(family, {}))
    config = make_config("sft", model, image_dataset(), train_iters=1, micro_batch_size=2, **UNFROZEN, **BF16)
    result, exact, half = run(config, cuda=True), Oracle(model, family), Oracle(model, family)
    for parameter in half.model.parameters():
        parameter.data = parameter.data.bfloat16()
    for oracle in (exact, half):
        oracle.sft_loss(result.steps[0]).backward()
    for part in ("llm", "vit", "aligner"):
        names = [name for name in exact.gradients() if part_of(name) == part]
        expected, theirs, ours = (
            torch.cat([each[name].flatten().double() for name in names])
            for each in (exact.gradients(), half.gradients(), stacked(result.trace.gradients[0]))
        )
        assert (ours - expected).norm() < 1.5 * (theirs - expected).norm(), part


@pytest.mark.slow
def test_a_rope_that_depends_on_the_length_is_refused(vision_model, image_dataset):
    flags = {"rope_scaling": "dynamic", "max_model_len": 1024}
    with pytest.raises(ConfigError, match="Choose a fixed --rope_scaling"):
        Setup.prepare(make_config("sft", vision_model("qwen3_vl"), image_dataset(), **flags), 1)
