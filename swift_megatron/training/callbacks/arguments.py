"""What a callback is handed in place of transformers' `TrainingArguments`, model, optimizer and data loaders."""

import json
import os
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from transformers.trainer_utils import IntervalStrategy, SaveStrategy

from swift_megatron.trainers.base import BaseMegatronTrainer
from swift_megatron.training.best_checkpoint import BestCheckpoint


class NotAvailableError(AttributeError):
    """An AttributeError, so that `hasattr` and `getattr` with a default tell the truth."""


class CallbackArguments:
    """The run's flags, and the fields of `TrainingArguments` that have a meaning here. Read-only."""

    def __init__(self, trainer: BaseMegatronTrainer, best: BestCheckpoint) -> None:
        config, topology = trainer.config, trainer.topology
        rows_at_once = config.micro_batch_size * topology.dp.size()
        local_rank = int(os.environ.get("LOCAL_RANK", 0))
        vars(self).update(
            config.model_dump(),
            output_dir=str(trainer.folder),
            logging_dir=config.tensorboard_dir or str(trainer.folder / "runs"),
            run_name=config.wandb_exp_name or config.swanlab_exp_name or trainer.folder.name,
            max_steps=config.train_iters or -1,
            learning_rate=config.lr,
            lr_scheduler_type=config.lr_decay_style,
            warmup_steps=config.lr_warmup_fraction or config.lr_warmup_iters,
            max_grad_norm=config.clip_grad,
            adam_epsilon=config.adam_eps,
            per_device_train_batch_size=config.micro_batch_size,
            per_device_eval_batch_size=config.micro_batch_size,
            train_batch_size=config.micro_batch_size,
            eval_batch_size=config.micro_batch_size,
            gradient_accumulation_steps=-(-config.global_batch_size // rows_at_once),
            logging_strategy=IntervalStrategy.STEPS,
            logging_first_step=True,
            eval_strategy=IntervalStrategy.NO if trainer.setup.data.val is None else IntervalStrategy.STEPS,
            eval_delay=0,
            save_strategy=SaveStrategy(config.save_strategy),
            metric_for_best_model=config.watched_metric,
            greater_is_better=best.rising if best.metric else None,
            load_best_model_at_end=False,
            push_to_hub=False,
            bf16=trainer.setup.dtype == torch.bfloat16,
            fp16=trainer.setup.dtype == torch.float16,
            device=topology.device,
            world_size=dist.get_world_size(),
            process_index=dist.get_rank(),
            local_process_index=local_rank,
            local_rank=local_rank,
            should_log=topology.is_main,
            should_save=topology.is_main,
        )

    def to_dict(self) -> dict[str, Any]:
        return dict(json.loads(self.to_json_string()))

    def to_json_string(self) -> str:
        return json.dumps(vars(self), indent=2, default=str)

    def to_sanitized_dict(self) -> dict[str, Any]:
        return {key: value if isinstance(value, int | float) else str(value) for key, value in self.to_dict().items()}

    def __getattr__(self, name: str) -> NoReturn:
        raise NotAvailableError(f"args.{name} has no counterpart here. args.to_dict() shows what there is")

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        raise NotAvailableError(f"args.{name} cannot change during a run. Set the flag in the TrainConfig")

    def __repr__(self) -> str:
        return f"CallbackArguments({self.to_json_string()})"


class _Unavailable:
    """Says why on first use. With None in its place, many callbacks would skip their work without a word."""

    def __init__(self, name: str, remedy: str, **available: Any) -> None:
        vars(self).update(available, _message=f"`{name}` is not available to callbacks: {remedy}")

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotAvailableError(vars(self).get("_message"))

    __getattr__ = __setattr__ = __call__ = __iter__ = __len__ = __getitem__ = _refuse

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"<{vars(self)['_message']}>"


def keywords(trainer: BaseMegatronTrainer) -> dict[str, Any]:
    """Those that transformers passes to every event."""
    rate = "the learning rate and the gradient's norm are in on_log's `logs`"
    rows = "rows are packed for each rank, without a DataLoader. Read the dataset yourself"
    return {
        "model": _Unavailable(
            "model",
            "it is split over the ranks. Load the checkpoint in on_save, or sample with predict_with_generate",
            config=trainer.setup.source.architecture.hf_config,
        ),
        "processing_class": trainer.setup.tokenizer,
        "optimizer": _Unavailable("optimizer", rate),
        "lr_scheduler": _Unavailable("lr_scheduler", rate),
        "train_dataloader": _Unavailable("train_dataloader", rows),
        "eval_dataloader": _Unavailable("eval_dataloader", rows),
    }
