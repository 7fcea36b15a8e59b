"""What a decoder layer and the head do beside their blocks: residual dropout, and a factor on the logits."""

import numpy as np
import pytest
import torch

from swift_megatron.engine.batching.step_batch import StepBatch
from swift_megatron.engine.scoring import Forward
from swift_megatron.types import Completion, Sample
from tests.models import oracle
from tests.models.support import run
from tests.support.ranks import run_ranks
from tests.support.training import assert_same_tensors, make_config, start_trainer

pytestmark = pytest.mark.slow


def test_residual_dropout_acts_only_in_training_and_recompute_repeats_it(tiny_model, dataset):
    model = tiny_model("phi3", resid_pdrop=0.3)
    config = make_config("sft", model, dataset("sft"), train_iters=1, micro_batch_size=4, tp=2)
    plain, recomputed = run(config), run(config.replace(recompute_granularity="full"))
    oracle.assert_gives(oracle.load(model), plain.steps[0], plain.before)
    assert abs(plain.trace.lines[0]["loss"] + plain.before.mean()) > 1e-3
    assert_same_tensors(recomputed.trace.gradients[0], plain.trace.gradients[0])


def values_and_head(config, sample):
    trainer = start_trainer(config)
    scored = trainer.pipeline.compute_token_values(trainer.policy.chunks, StepBatch([[sample]]), "v", Forward.values)
    return scored.completions[0].token_values["v"], trainer.policy.model.chunks[0].output_layer.weight.detach()


def test_granites_logit_scale_leaves_a_scalar_head_alone(tiny_model, dataset):
    model, ids = tiny_model("granite"), np.arange(5, 15, dtype=np.int32)
    sample = Sample(0, ids[:4], (Completion(ids[4:], np.ones(6, np.float32)),))
    [(values, head)] = run_ranks(1, values_and_head, make_config("rm", model, dataset("dpo")), sample)
    hidden = oracle.load(model).model(torch.tensor(ids)[None].long()).last_hidden_state[0, 3:-1].detach()
    assert head.abs().max() > 0
    np.testing.assert_allclose(values, hidden @ head[0], atol=1e-5)
