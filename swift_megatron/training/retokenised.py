"""Lets a checkpoint resume whose data is unchanged, but is tokenised differently since it was saved."""

from swift_megatron.checkpoint.saved_run import SavedRun
from swift_megatron.data.tokenize.tokenizer import load_tokenizer
from swift_megatron.data.v1.fingerprint import fingerprint_v1
from swift_megatron.tasks.setup import Setup

# They came with format 2 of the prepared data, so a checkpoint that records them has no older tokens.
_FORMAT_2_FLAGS = ("chat_template", "response_prefix", "split_answers")


def accept_retokenised(setup: Setup, saved: SavedRun) -> bool:
    """Whether today's data and flags give the checkpoint's tokens under its own rules. If so, the summary says it."""
    config, data = setup.config, setup.data
    if any(name in saved.state["flags"] or getattr(config, name) is not None for name in _FORMAT_2_FLAGS):
        return False
    tokenizer = load_tokenizer(config, setup.source.folder)
    fingerprint, rows = fingerprint_v1(config, tokenizer, config.task_spec.sample_kind, data.max_length)
    if fingerprint != saved.state["origin"]["data"]:
        return False
    warning = (
        f"The data is the same as when {saved.folder} was saved, but this version corrects how some rows are read or "
        "tokenised. The corrected tokens are trained from here on."
    )
    if rows != data.report.train_rows:
        warning += (
            f" There are now {data.report.train_rows:,} training rows instead of {rows:,}, so the current epoch may "
            "repeat or skip some."
        )
    data.report.warnings.append(warning)
    return True
