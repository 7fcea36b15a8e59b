"""Starts a run from Python."""

import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from swift_megatron.config import TrainConfig
from swift_megatron.config.peer_defaults import differing_defaults
from swift_megatron.config.train_config import require_inputs
from swift_megatron.data.io.arguments import datasets_of, is_stream, read_whole
from swift_megatron.data.io.in_memory import MemoryRows, lending_datasets
from swift_megatron.errors import ConfigError
from swift_megatron.launch.script_tasks import as_rank
from swift_megatron.plugins.loader import lending_object
from swift_megatron.utils.host_program import freeing_the_models, outside_running_loop

_Reward = str | Callable[..., Any]


def train(
    config: TrainConfig,
    train_dataset: Any = None,
    eval_dataset: Any = None,
    *,
    model: Any = None,
    processing_class: Any = None,
    reward_funcs: _Reward | Sequence[_Reward] | None = None,
    callbacks: Sequence[Any] | None = None,
    tools: Sequence[Callable[..., Any]] | None = None,
    environment_factory: Any = None,
) -> Path:
    """Train in this process, and return the folder with the run's logs and checkpoints.

    For several ranks, start the script with torchrun or srun, so that each rank calls this with equal arguments.

    Args:
        config: The run's flags. Leave out those that the other arguments stand for.
        train_dataset: A `datasets.Dataset` or `IterableDataset`, a list of rows, a DataFrame or a path. A list or a
            dict of datasets is like several values of `--dataset`.
        eval_dataset: The same, for `--val_dataset`. Each dataset of a dict also gets log keys of its own.
        model: A transformers model, a folder or a hub id. A loaded model has the trained weights when this returns.
        processing_class: A tokenizer or a processor, in place of the model's own.
        reward_funcs: Callables, which are called as TRL calls them, and names as in `--reward_funcs`.
        callbacks: transformers' `TrainerCallback`s.
        tools: Functions that the model may call, as in TRL.
        environment_factory: What makes an episode's environment, such as its class, as in TRL.
    """
    if not isinstance(config, TrainConfig):
        raise ConfigError(f"train() takes a TrainConfig first, and got a {type(config).__name__}.")
    if config.print_config:
        raise ConfigError("print_config is a flag of the command line. Print the TrainConfig instead.")
    with as_rank(config.ddp_timeout), contextlib.ExitStack() as lent:
        from swift_megatron.rewards.registry import lending_rewards, name_rewards
        from swift_megatron.training.run import run_training

        flags, datasets = _data_flags(config, train_dataset, eval_dataset)
        lent.enter_context(lending_datasets(datasets))
        if model is not None:
            if config.model not in (config.mcore_model, getattr(model, "name_or_path", model)):
                _refuse_both(config, "model", "model")
            flags["model"] = model
        if reward_funcs is not None:
            _refuse_both(config, "reward_funcs", "reward_funcs")
            flags["reward_funcs"], callables = name_rewards(reward_funcs)
            lent.enter_context(lending_rewards(callables))
        if tools is not None:
            _refuse_both(config, "tools", "tools")
            listed = tools if isinstance(tools, list | tuple) else [tools]
            flags["tools"] = [lent.enter_context(lending_object(each)) for each in listed]
        if environment_factory is not None:
            _refuse_both(config, "environment_factory", "environment_factory")
            flags["environment_factory"] = lent.enter_context(lending_object(environment_factory))
        config = config.replace(**flags) if flags else config
        require_inputs(config)
        with freeing_the_models(), outside_running_loop():
            return run_training(config, differing_defaults(config), callbacks or (), processing_class)


def _data_flags(config: TrainConfig, train_dataset: Any, eval_dataset: Any) -> tuple[dict[str, Any], list[MemoryRows]]:
    """The flags that name the datasets, and those of them that are in memory."""
    flags: dict[str, Any] = {}
    in_memory: list[MemoryRows] = []
    if train_dataset is None and not config.dataset:
        raise ConfigError("--dataset is missing. Give train() a train_dataset, or the TrainConfig a dataset.")
    for flag, argument, given in (
        ("dataset", "train_dataset", train_dataset),
        ("val_dataset", "eval_dataset", eval_dataset),
    ):
        if given is None:
            continue
        _refuse_both(config, flag, argument)
        datasets = datasets_of(argument, given)
        streams = flag == "dataset" and any(map(is_stream, datasets)) and _may_stream(config)
        if streams:
            flags["streaming"] = True
        flags[flag] = [each if isinstance(each, str) else each.name for each in datasets]
        in_memory += [each if streams else read_whole(each) for each in datasets if not isinstance(each, str)]
    return flags, in_memory


def _may_stream(config: TrainConfig) -> bool:
    if "streaming" in config.model_fields_set:
        return config.streaming
    if not config.train_iters:
        raise ConfigError(
            "train_dataset has no length, and may have no end. Give the TrainConfig train_iters to stream it, or "
            "streaming=False to read all of it first."
        )
    return True


def _refuse_both(config: TrainConfig, flag: str, argument: str) -> None:
    if getattr(config, flag):
        raise ConfigError(f"train() got {argument}, and the TrainConfig has {flag} too. Keep one.")
