"""Several runs on one set of ranks, which costs less than starting ranks for each."""

import functools
import tempfile
from pathlib import Path

from tests.support import training
from tests.support.models import make_rows, write_rows
from tests.support.ranks import run_ranks
from tests.support.training import make_config, ranks_needed, trace_on_rank

TASKS = ("sft", "dpo", "kto", "rm", "orpo", "simpo", "cpo")


def _each(function, configs):
    # Each join leaves the threads of its Gloo groups behind, so runs in one layout share them.
    training.join_ranks = functools.lru_cache(maxsize=1)(training.join_ranks)
    return {name: function(config) for name, config in configs.items()}


def on_ranks(function, configs, dp=1):
    """Each rank's `{name: function(config)}`."""
    (world,) = {ranks_needed(config, dp) for config in configs.values()}
    return run_ranks(world, _each, function, configs)


def train_each(configs, dp=1):
    return on_ranks(trace_on_rank, configs, dp)[0]


def rows_file(folder, rows):
    return write_rows(Path(tempfile.mkdtemp(dir=folder)) / "rows.jsonl", rows)


def config_for(task, model, rows, folder, **flags):
    return make_config(task, model, rows_file(folder, rows), **flags)


def plain_rows(task):
    """`make_rows` with strings in place of turns."""
    return [
        {key: value[0]["content"] if isinstance(value, list) else value for key, value in row.items()}
        for row in make_rows(task)
    ]
