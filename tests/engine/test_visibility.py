import json
import re

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM

from swift_megatron.models.families import describe
from swift_megatron.models.flops import backward_passes, forward_flops
from swift_megatron.training.run import run_training
from tests.support.ranks import run_ranks
from tests.support.training import make_config, start_trainer


def test_forward_flops_are_torchs_count_less_the_masked_half_of_attention(tiny_model):
    model = AutoModelForCausalLM.from_pretrained(tiny_model(), attn_implementation="eager")
    with FlopCounterMode(display=False) as counter:
        model(torch.zeros(1, 20, dtype=torch.int64))
    masked_pairs, rotary_angles = 20 * 19 // 2, 2 * 20 * 4
    counted = forward_flops(describe(model.config), [(20, 0)], 20) + 4 * 4 * 32 * masked_pairs
    assert counted == pytest.approx(counter.get_total_flops(), abs=rotary_angles)


@pytest.mark.parametrize("pattern", ["nothing", r"embed|layers\.0\.", r"layers\.0\.", "embed|layers|norm"])
def test_backward_costs_what_torch_counts_for_the_matrices_that_freezing_leaves(pattern, tiny_model):
    model = AutoModelForCausalLM.from_pretrained(tiny_model(tie_word_embeddings=False))
    frozen = frozenset(name for name, _ in model.named_parameters() if re.search(pattern, name))
    for name in frozen:
        model.get_parameter(name).requires_grad_(False)
    with FlopCounterMode(display=False) as forward:
        loss = model(torch.zeros(1, 20, dtype=torch.int64)).logits.sum()
    with FlopCounterMode(display=False) as backward:
        loss.backward()
    ahead, back = (each.get_flop_counts()["Global"][torch.ops.aten.mm] for each in (forward, backward))
    assert backward_passes(describe(model.config), frozen) == back / ahead


def forward_flops_of_a_step(config):
    trainer = start_trainer(config)
    trainer.train_step()
    return trainer.pipeline.take_flops() / (
        1 + backward_passes(trainer.setup.source.architecture, trainer.setup.source.frozen)
    )


@pytest.mark.slow
def test_a_step_counts_the_backward_pass_of_its_own_freezing(tiny_model, dataset):
    configs = (make_config("sft", tiny_model(), dataset("sft"), freeze_parameters_ratio=ratio) for ratio in (0, 0.7))
    whole, frozen = (run_ranks(1, forward_flops_of_a_step, config)[0] for config in configs)
    assert frozen == pytest.approx(whole)


@pytest.mark.slow
def test_the_log_counts_the_same_work_in_any_layout_and_mode_and_a_trace_is_written(tiny_model, dataset, tmp_path):
    work = []
    for ranks, flags in ((1, {"profile": True}), (4, {"pp": 2, "reference_pass": "inline"})):
        flags |= {"output_dir": str(tmp_path / str(ranks)), "train_iters": 1, "save_strategy": "no"}
        run_ranks(ranks, run_training, make_config("dpo", tiny_model(), dataset("dpo"), micro_batch_size=2, **flags))
        line = json.loads((tmp_path / str(ranks) / "logging.jsonl").read_text())
        work.append([line[key] * line["step_time"] for key in ("flops_per_second", "tokens_per_second")])
        assert {"time/forward_backward", "time/optimizer", "memory(GiB)"} <= line.keys()
        assert ("time/reference" in line) == (ranks == 1)
    assert work[0] == pytest.approx(work[1])
    assert min(work[0]) > 0
    events = json.loads((tmp_path / "1" / "trace-rank0.json").read_text())["traceEvents"]
    assert {"reference", "forward_backward", "optimizer"} <= {event.get("name") for event in events}
