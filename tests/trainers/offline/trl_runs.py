"""TRL's own trainers, with the optimizer settings of `make_config`."""

import tempfile
from collections import defaultdict

import pytest
import torch
import trl
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, PrinterCallback

from tests.support.training import TOLERANCE, Trace, assert_same_tensors

_SEED = 42
_OUR_KEYS = {"accuracy": "rewards/accuracies", "margin": "rewards/margins"}


def _classes(task):
    if task in ("cpo", "simpo"):
        from trl.experimental.cpo import CPOConfig, CPOTrainer

        return CPOTrainer, CPOConfig
    name = {"sft": "SFT", "dpo": "DPO", "kto": "KTO", "rm": "Reward"}[task]
    return getattr(trl, f"{name}Trainer"), getattr(trl, f"{name}Config")


def _unshuffled(rows):
    """The order that KTOTrainer's one shuffle turns into `rows`."""
    places = list(Dataset.from_dict({"place": list(range(len(rows)))}).shuffle(seed=_SEED)["place"])
    return [rows[places.index(place)] for place in range(len(rows))]


def train_with_trl(task, folder, rows, reference=None, steps=3, micro_batch=8, **options):
    trainer_class, config_class = _classes(task)
    loader = AutoModelForSequenceClassification if task == "rm" else AutoModelForCausalLM
    model = loader.from_pretrained(folder, dtype=torch.float32)
    models = {"ref_model": AutoModelForCausalLM.from_pretrained(reference, dtype=torch.float32)} if reference else {}
    with tempfile.TemporaryDirectory() as output:
        arguments = config_class(
            output,
            max_steps=steps,
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=8 // micro_batch,
            train_sampling_strategy="sequential",
            learning_rate=1e-3,
            lr_scheduler_type="constant",
            adam_beta2=0.95,
            adam_epsilon=1e-4,
            weight_decay=0.1,
            seed=_SEED,
            use_cpu=True,
            bf16=False,
            activation_checkpointing=False,
            logging_steps=1,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
            **options,
        )
        trainer = trainer_class(
            model=model,
            args=arguments,
            train_dataset=Dataset.from_list(_unshuffled(rows) if task == "kto" else rows),
            processing_class=AutoTokenizer.from_pretrained(folder),
            **models,
        )
        trainer.remove_callback(PrinterCallback)
        gradients = defaultdict(dict)
        for name, parameter in model.named_parameters():
            parameter.register_post_accumulate_grad_hook(
                lambda parameter, name=name: gradients[trainer.state.global_step].update({name: parameter.grad.clone()})
            )
        trainer.train()
    lines = [{_OUR_KEYS.get(key, key): value for key, value in line.items()} for line in trainer.state.log_history]
    return Trace(lines[:steps], list(gradients.values()))


def assert_matches_trl(ours, theirs, keys=()):
    for line, expected in zip(ours.lines, theirs.lines, strict=True):
        for key in ("loss", "grad_norm"):
            assert line[key] == pytest.approx(expected[key], rel=TOLERANCE), key
        for key in keys:
            assert line[key] == pytest.approx(expected[key], rel=TOLERANCE, abs=TOLERANCE), key
    assert_same_tensors(ours.gradients[0], theirs.gradients[0])
