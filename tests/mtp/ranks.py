"""Ranks import this, so it imports no oracle."""

from swift_megatron.checkpoint.convert import ExportInput, convert
from swift_megatron.config import TrainConfig
from swift_megatron.parallel.layout import Layout
from swift_megatron.parallel.topology import join_ranks


def export(model, adapter, output):
    given = ExportInput.find(TrainConfig(task="sft", model=str(model)), adapter)
    convert(given, join_ranks(Layout(), 180), output, to_mcore=False, merge=bool(adapter))
