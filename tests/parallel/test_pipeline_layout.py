import itertools

import pytest

from swift_megatron.errors import ConfigError
from swift_megatron.parallel.layout import Layout
from tests.support.training import make_config

ENDS = {"account_for_embedding_in_pipeline_split": True, "account_for_loss_in_pipeline_split": True}


def layout_of(pp, text=None, **flags):
    return Layout.of(make_config("sft", "model", "rows", pp=pp, pipeline_model_parallel_layout=text, **flags), pp)


@pytest.mark.parametrize(
    ("pp", "text", "counts", "vpp"),
    [
        (1, "Et*4L", [4], 1),
        (2, "Ettt|tL", [3, 1], 1),
        (4, "Et*3|(t*4|)*2,tL", [3, 4, 4, 1], 1),
        (2, "E|t*5||L", [0, 5, 0, 0], 2),
        (16, "Et*3|(tt|)*29,|L", [3, *[2] * 29, 0, 0], 2),
    ],
)
def test_a_layout_gives_the_chunks_and_the_virtual_stages(pp, text, counts, vpp):
    layout = layout_of(pp, text)
    assert (layout.chunk_layers(sum(counts)), layout.vpp) == (counts, vpp)


def test_a_model_of_another_depth_is_cut_in_proportion():
    assert layout_of(2, "E|t*6|tt|tL").chunk_layers(18) == [0, 12, 4, 2]
    for shares, layers in itertools.product(itertools.product((0, 1, 2, 7), repeat=3), range(1, 20)):
        if any(shares):
            counts = Layout(pp=3, listed_layers=shares).chunk_layers(layers)
            assert sum(counts) == layers
            assert not any(count for count, share in zip(counts, shares, strict=True) if not share)
            assert sum(map(bool, counts)) == min(layers, sum(map(bool, shares)))
            assert layers != sum(shares) or counts == list(shares)


@pytest.mark.parametrize(
    ("pp", "vpp", "layers", "embedding", "loss"),
    [(2, 1, 6, True, True), (4, 1, 7, False, True), (2, 2, 2, True, True), (4, 2, 15, True, False)],
)
def test_counting_the_ends_as_layers_cuts_where_megatron_does(pp, vpp, layers, embedding, loss):
    import torch
    from megatron.core.transformer.transformer_block import get_num_layers_to_build
    from megatron.core.transformer.transformer_config import TransformerConfig

    flags = dict(zip(ENDS, (embedding, loss), strict=True))
    flags["virtual_pipeline_model_parallel_size"] = vpp if vpp > 1 else None
    sizes = {"num_layers": layers, "hidden_size": 8, "num_attention_heads": 1, "pipeline_model_parallel_size": pp}
    theirs = TransformerConfig(pipeline_dtype=torch.float32, **sizes, **flags)
    expected = [
        get_num_layers_to_build(theirs, chunk if vpp > 1 else None, rank) for chunk in range(vpp) for rank in range(pp)
    ]
    assert layout_of(pp, **flags).chunk_layers(layers) == expected


def test_the_ends_count_as_layers_where_the_stages_do_not_divide_them():
    assert layout_of(3, **ENDS).chunk_layers(6) == [2, 3, 1]
    assert layout_of(1, **ENDS).chunk_layers(6) == [6]


@pytest.mark.parametrize(
    ("pp", "text", "flags", "message"),
    [
        (2, "Ett|txL", {}, "cannot be read"),
        (2, "E(tt|tL", {}, "cannot be read"),
        (2, "", {}, "must begin with its only E"),
        (2, "tt|ttL", {}, "must begin with its only E"),
        (2, "|EttL", {}, "must begin with its only E"),
        (2, "EttL|", {}, "end with its only L"),
        (2, "EtL|tL", {}, "end with its only L"),
        (2, "E|L", {}, "has no layers"),
        (2, "Et*99999999999|L", {}, "over 999 times"),
        (2, "Et|t|tL", {}, "has 3 stage"),
        (1, "Et|tL", {}, "Use a size of 2"),
        (2, "Et|t|t|tL", {"vpp": 3}, "the layout decides"),
        (2, "Et|tmL", {}, "has 1 m, but --mtp_num_layers is 0"),
        (3, "Ett|m|L", {"mtp_num_layers": 1}, "Put m just before L"),
        (2, "Et|tL", ENDS, "both say where the pipeline is cut"),
        (2, None, ENDS | {"decoder_last_pipeline_num_layers": 1}, "both say where the pipeline is cut"),
    ],
)
def test_refusals(pp, text, flags, message):
    with pytest.raises(ConfigError, match=message):
        layout_of(pp, text, **flags)
