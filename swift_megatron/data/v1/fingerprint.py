"""The digest that a checkpoint of format 1 would hold for a command's training rows."""

from typing import Any

from swift_megatron.config import TrainConfig
from swift_megatron.data.cache.build import build_store, open_store
from swift_megatron.data.cache.folders import cached_folder
from swift_megatron.data.live import LiveSamples
from swift_megatron.data.prepare import cache_key, streamed_fingerprint
from swift_megatron.data.tokenize.trained_format import TrainedFormat
from swift_megatron.data.v1.encoder import EncoderV1
from swift_megatron.data.v1.files import source_v1
from swift_megatron.errors import DataError
from swift_megatron.types import SampleKind


def fingerprint_v1(config: TrainConfig, tokenizer: Any, kind: SampleKind, max_length: int) -> tuple[str, int | None]:
    """The digest and the number of rows, which is None when streaming. The digest is empty if format 1 refuses them."""
    encoder = EncoderV1(config, tokenizer, kind, max_length)
    sources = [source_v1(spec, streaming=config.streaming) for spec in config.dataset]
    if config.val_dataset:
        config = config.model_copy(update={"split_dataset_ratio": 0.0})
    try:
        if config.streaming:
            first, _ = LiveSamples(config, encoder, sources, TrainedFormat(None)).preview()
            return streamed_fingerprint(sources, first), None
        key = cache_key(config, tokenizer, encoder, sources, []) + "-v1"
        with cached_folder(key, lambda folder: build_store(folder, config, encoder, sources, []), keep=False) as folder:
            train = open_store(folder)[0]
    except DataError:
        return "", None
    assert train is not None
    return train.fingerprint, len(train)
