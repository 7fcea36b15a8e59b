"""An SFT trainer whose loss is the divergence from a teacher, so that the engine's part is tested by itself."""

from dataclasses import replace

import numpy as np

from swift_megatron.engine.offload import HostOffload
from swift_megatron.ops.divergence import Divergence
from swift_megatron.utils.metrics import mean
from tests.support import emulator
from tests.support.training import start_trainer, trace_on_rank

SETTINGS = Divergence(beta=0.3, temperature=0.9, sft_alpha=0.2)


def with_hint(sample):
    """Prompts grow unevenly, so that under CP the two models' packs are cut in other places."""
    return replace(
        sample, prompt=np.concatenate([np.arange(5, 8 + 3 * (sample.row % 4), dtype=np.int32), sample.prompt])
    )


def distil(trainer, folder, settings=SETTINGS, offload=False):
    teacher, host = trainer.load_model(trainer.setup.companion(str(folder), "--teacher_model")), HostOffload()

    def prepare_step(step_batch):
        host.restore()
        student = trainer.setup.source.architecture
        step_batch, trainer.states = trainer.pipeline.compute_teacher_states(
            teacher.chunks, step_batch, student, with_hint
        )
        if offload:
            weights = [each for chunk in teacher.chunks for each in chunk.parameters()]
            host.offload(weights, [], trainer.states.resident)
            assert sum(each.untyped_storage().nbytes() > 0 for each in weights) <= 1
        return step_batch

    def loss_func(policy):
        per_token = 1 / trainer.totals.scored_tokens
        grad = per_token * trainer.totals.tokens * trainer.policy.loss_scale
        loss = policy.divergence(trainer.states.of(policy.batch), settings, grad)
        return trainer.step_loss(policy.batch, per_token * loss.total, {"divergence": mean(loss.divergences)})

    trainer.prepare_step, trainer.loss_func = prepare_step, loss_func


def trace_and_samples(config, folder, offload=False):
    samples = []

    def prepare(trainer):
        distil(trainer, folder, offload=offload)
        samples.extend(trainer.setup.data.train[index] for index in range(config.global_batch_size))

    return trace_on_rank(config, prepare), samples


def waits_in_a_step(config, folder, settings):
    trainer = start_trainer(config)
    distil(trainer, folder, settings)
    trainer.train_step()
    with emulator.counting() as counts:
        trainer.forward_backward(trainer.policy, trainer._begin(trainer.next_step_batch()), trainer.forward_step)
    return list(counts.syncs.elements())
