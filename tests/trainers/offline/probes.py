"""What tests look at inside a trainer, on its ranks."""

import gc
from pathlib import Path
from unittest import mock

from swift_megatron.models.export import save_adapter, save_model
from swift_megatron.models.gpt import PackedGPT
from swift_megatron.trainers.base import BaseMegatronTrainer
from tests.support.training import log_line, start_trainer, trace_on_rank


def passes_of_a_step(config):
    """Tokens read by each forward on this rank, and the length of each tensor that it hands to the schedule."""
    trainer = start_trainer(config)
    seen = {"policy": [], "reference": [], "sent": []}
    for role, model in (("policy", trainer.policy.model), ("reference", trainer.reference)):
        model.chunks[0].register_forward_pre_hook(lambda _, args, role=role: seen[role].append(len(args[0])))
    forward_step = trainer.forward_step

    def watched(*args):
        output, loss = forward_step(*args)
        seen["sent"].append(len(output))
        return output, loss

    trainer.forward_step = watched
    trainer.train_step()
    return seen


def evaluation_before_training(config):
    trainer = start_trainer(config)
    return log_line(trainer, trainer.evaluate())


def warnings_of(config):
    trainer = start_trainer(config)
    return trainer.warnings + trainer.setup.data.report.warnings


def empty_window_line(config):
    trainer = start_trainer(config)
    return log_line(trainer, trainer.metrics)


def reference_only_weights(config):
    """Names of the reference's tensors that have memory of their own."""
    trainer = start_trainer(config)
    policy = {parameter.data_ptr() for chunk in trainer.policy.model.chunks for parameter in chunk.parameters()}
    shards = trainer.reference.shards + trainer.reference.lora_shards
    return {shard.name for shard in shards if shard.parameter.data_ptr() not in policy}


def trace_counting_models(config):
    """The trace, how many frozen models were loaded, and how many chunks of others lived when the policy was."""
    frozen, alive = [], []

    def chunks():
        return sum(type(each) is PackedGPT for each in gc.get_objects())

    def load_model(
        trainer, source, *, trainable=False, share_frozen_with=None, original=BaseMegatronTrainer.load_model
    ):
        if trainable:
            alive.append(chunks() - before)
        else:
            frozen.append(source.name)
        return original(trainer, source, trainable=trainable, share_frozen_with=share_frozen_with)

    gc.collect()
    before = chunks()
    with mock.patch.object(BaseMegatronTrainer, "load_model", load_model):
        return trace_on_rank(config), len(frozen), max(0, *alive)


def train_and_export(config):
    """The evaluation of the trained model, which is left in `merged` and, under LoRA, in `adapter`."""
    trainer = start_trainer(config)
    while trainer.step < trainer.total_steps:
        trainer.train_step()
    model, tokenizer, folder = trainer.policy.model, trainer.setup.tokenizer, Path(config.output_dir)
    save_model(model, tokenizer, folder / "merged")
    if config.tuner_type == "lora":
        save_adapter(model, tokenizer, folder / "adapter")
    return log_line(trainer, trainer.evaluate())
