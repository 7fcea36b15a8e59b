"""`--cp_comm_type a2a`, from the exchange itself to whole models."""

import pytest
import torch
import torch.distributed as dist

from swift_megatron.errors import ConfigError
from swift_megatron.models.families import read_spec
from swift_megatron.ops.packing import Segment, lay_out
from swift_megatron.parallel.head_exchange import heads_to_tokens, tokens_to_heads
from swift_megatron.parallel.layout import Layout
from tests.families import checks
from tests.support.ranks import run_ranks


def there_and_back():
    group = dist.group.WORLD
    whole = torch.arange(12 * 6 * 5.0).view(12, 6, 5)
    own = whole[lay_out([Segment(12)], group.size(), group.rank()).tokens].requires_grad_()
    heads = tokens_to_heads(own, group)
    (grad,) = torch.autograd.grad(heads.square().sum(), own)
    pairs = (heads, whole.chunk(group.size(), 1)[group.rank()]), (heads_to_tokens(heads, group), own), (grad, 2 * own)
    return [torch.equal(*pair) for pair in pairs]


@pytest.mark.slow
def test_a_rank_gets_its_heads_of_the_whole_pack_in_order():
    assert run_ranks(3, there_and_back) == [[True] * 3] * 3


def test_heads_that_the_ranks_do_not_divide_are_refused(tiny_model):
    spec = read_spec(tiny_model("llama"), "--model")
    spec.check_layout(Layout(world=8, tp=2, cp=4))
    with pytest.raises(ConfigError, match="4 attention heads among 2 TP x 4 CP ranks.* Use --cp_comm_type all_gather"):
        spec.check_layout(Layout(world=8, tp=2, cp=4, cp_comm_type="a2a"))


@pytest.mark.slow
@pytest.mark.parametrize("cuda", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v3", "qwen3_5_text"])
def test_windows_sinks_latents_and_recurrences_under_tp_equal_transformers(family, cuda, tiny_model, dataset, tmp_path):
    layout = {"tp": 2, "sp": True, "cp": 2, "cp_comm_type": "a2a"}
    checks.assert_equals_transformers(tiny_model(family), dataset, tmp_path, cuda=cuda, **layout)
