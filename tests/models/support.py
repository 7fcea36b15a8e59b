"""Traced runs that also score their rows and save their model. Ranks import this, so it imports no oracle."""

import json
import shutil
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from swift_megatron.engine.batching.step_batch import StepBatch
from swift_megatron.engine.scoring import Forward
from swift_megatron.models.export import save_adapter, save_model
from swift_megatron.parallel.collectives import gather_objects
from tests.support.ranks import run_ranks
from tests.support.training import Trace, ranks_needed, trace_on_rank


@dataclass
class Run:
    """Attributes:
    steps: The samples of each step.
    before, after: Log-probs of the first step's scored tokens, before and after training.
    """

    trace: Trace
    steps: list
    before: np.ndarray
    after: np.ndarray


def changed(source, folder, drop=(), **keys):
    """A copy of a model with other keys in its config.json."""
    shutil.copytree(source, folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({key: config[key] for key in config if key not in drop} | keys))
    return folder


def score(trainer, samples, chunks=None):
    step_batch = StepBatch([sample] for sample in samples)
    scored = trainer.pipeline.compute_token_values(
        chunks or trainer.policy.chunks, step_batch, "score", Forward.logprobs
    )
    return np.concatenate([each.token_values["score"][each.weights != 0] for each in scored.completions])


def assert_replicas_identical(trainer):
    """Every copy of a block, on any TP, DP or CP rank or at either tied end, has the same bits."""
    own = [
        ((role, shard.name, shard.offset), zlib.crc32(shard.local.float().cpu().numpy().tobytes()))
        for role, learner in trainer.learners.items()
        for shard in learner.model.shards + learner.model.lora_shards
    ]
    digests = {}
    for held in gather_objects(own):
        for block, digest in held:
            assert digests.setdefault(block, digest) == digest, block


def run_on_rank(config, folder=None):
    """With a `folder`, the model is saved in its "model" and any adapter in its "adapter"."""
    seen = {}

    def prepare(trainer):
        steps = [trainer.next_step_batch().samples for _ in range(trainer.total_steps)]
        trainer.stream.seek(0)
        seen.update(trainer=trainer, steps=steps, before=score(trainer, steps[0]))

    trace = trace_on_rank(config, prepare)
    trainer = seen["trainer"]
    assert_replicas_identical(trainer)
    if folder:
        save_model(trainer.policy.model, trainer.setup.tokenizer, Path(folder, "model"))
        if config.tuner_type == "lora":
            save_adapter(trainer.policy.model, trainer.setup.tokenizer, Path(folder, "adapter"))
    return Run(trace, seen["steps"], seen["before"], score(trainer, seen["steps"][0]))


def run(config, folder=None, dp=1, cuda=False):
    return run_ranks(ranks_needed(config, dp), run_on_rank, config, folder, cuda=cuda)[0]


def reference_on_rank(config):
    """After training: the trace, some rows, the reference's and the policy's log-probs, and the reference's copies."""
    trainers = []
    trace = trace_on_rank(config, trainers.append)
    (trainer,) = trainers
    samples = trainer.next_step_batch().samples
    shared = {shard.local.data_ptr() for shard in trainer.policy.model.shards}
    copies = {shard.name for shard in trainer.reference.shards if shard.local.data_ptr() not in shared}
    return trace, samples, score(trainer, samples, trainer.reference.chunks), score(trainer, samples), copies
