"""Keeps libraries from saying what is of no use to our users."""

import contextlib
import warnings
from collections.abc import Iterator


def ignore_megatron_warnings() -> None:
    """Megatron warns on import about each optional kernel library that is absent."""
    warnings.filterwarnings("ignore", module=r"megatron\.")


@contextlib.contextmanager
def quiet_transformers() -> Iterator[None]:
    """For work on a model that is not the user's: no remarks, warnings or progress bars."""
    from transformers.utils import logging

    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity(logging.CRITICAL)
    logging.disable_progress_bar()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()
