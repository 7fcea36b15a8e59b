"""Functions for ranks, apart from test modules whose imports each rank would repeat."""

import contextlib
import io

from megatron.core import dist_checkpointing

from swift_megatron.cli.main import main


def read_with_megatron(folder):
    return dist_checkpointing.load_plain_tensors(str(folder))


def export_on_rank(commands):
    outcomes = []
    for words in commands:
        with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.redirect_stderr(output):
            outcomes.append((main(["export", *map(str, words)]), output.getvalue()))
    return outcomes
