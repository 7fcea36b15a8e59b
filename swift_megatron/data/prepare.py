"""From a command's data flags to samples, with a report of what became of each row."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from itertools import accumulate, islice, pairwise, starmap
from pathlib import Path
from typing import Any

from swift_megatron.config import TrainConfig
from swift_megatron.config.dataset_names import dataset_names
from swift_megatron.data.cache.build import build_store, open_store
from swift_megatron.data.cache.folders import cached_folder
from swift_megatron.data.cache.image_files import has_images, image_files_are_unchanged
from swift_megatron.data.cache.spilled_images import clear_unused_images
from swift_megatron.data.cache.store import SampleSet, to_record, trained_part
from swift_megatron.data.formats.columns import plain_renames, rename
from swift_megatron.data.images.limits import Limits
from swift_megatron.data.images.processor import ImageProcessor, image_processor_of
from swift_megatron.data.images.rows import mentions_images
from swift_megatron.data.io.readers import place
from swift_megatron.data.io.sources import Source, resolve_source
from swift_megatron.data.live import PREVIEW_ROWS, LiveSamples, require_within_budget
from swift_megatron.data.mixing import Mix, streamed_summary_lines
from swift_megatron.data.report import DataReport, DatasetReport
from swift_megatron.data.tokenize.classification import ClassificationEncoder
from swift_megatron.data.tokenize.distillation import DistillationEncoder
from swift_megatron.data.tokenize.encoder import RowEncoder
from swift_megatron.data.tokenize.teacher_tags import TeacherTags
from swift_megatron.data.tokenize.trained_format import TrainedFormat
from swift_megatron.errors import ConfigError
from swift_megatron.types import Labels, Sample, SampleKind
from swift_megatron.version import __version__

_FLAGS_THAT_SHAPE_ROWS = {
    "columns",
    "data_seed",
    "dataset_shuffle",
    "enable_thinking",
    "loss_scale",
    "response_prefix",
    "split_answers",
    "split_dataset_ratio",
    "strict",
    "truncation_strategy",
    "use_chat_template",
}


@dataclass(frozen=True)
class PreparedData:
    """The rows of a run.

    Attributes:
        train: None when streaming, and in a command that does not train and has no `--dataset`.
        fingerprint: Changes with the training rows, not with their path. When streaming it covers each file's size
            and the first rows.
        trained: The template and the end tokens of these rows.
        live: When streaming, the training rows; each iteration reads them again from the start.
        tree_budget: The most tokens of a row with forks. With 0, each branch is a row of its own.
        has_images: Whether a row has an image. Of streamed rows, the first ones decide.
        val_datasets: The rows of `val` that each `--val_dataset` gave, by its name, if there are several.
        mix: Under `--interleave_prob`, what an epoch takes of `train`. Streamed rows are mixed in `live`.
    """

    train: SampleSet | None
    val: SampleSet | None
    report: DataReport
    fingerprint: str
    max_length: int
    trained: TrainedFormat
    live: Iterable[Sample] | None = None
    tree_budget: int = 0
    has_images: bool = False
    val_datasets: dict[str, range] = field(default_factory=dict)
    mix: Mix | None = None


def prepare_data(
    config: TrainConfig,
    tokenizer: Any,
    kind: SampleKind,
    max_length: int,
    *,
    tree_budget: int | None = None,
    labels: Labels | None = None,
    trains: bool = True,
) -> PreparedData:
    """Read, check and tokenise the datasets. Of the ranks on one machine, one does the work while the others wait."""
    if trains and not config.dataset:
        raise ConfigError("--dataset is missing. Give a file, a folder or a hub id.")
    if config.streaming and config.fetch_image_urls:
        raise ConfigError(
            "With --streaming each rank would fetch every image, and might not get the same. Drop --streaming true, or "
            "download the images and drop --fetch_image_urls true."
        )
    Limits.of(config)
    train_sources = [resolve_source(spec, streaming=config.streaming) for spec in config.dataset]
    val_sources = [resolve_source(spec, validation=True) for spec in config.val_dataset]
    _use_processor_template(config, tokenizer, train_sources or val_sources)
    encoder: RowEncoder
    if labels:
        encoder = ClassificationEncoder(config, tokenizer, max_length, labels)
    else:
        encoder = (DistillationEncoder if "teacher" in config.roles else RowEncoder)(
            config, tokenizer, kind, max_length
        )
    if tree_budget is not None:
        encoder.tree_budget = tree_budget
    if tags := TeacherTags.of(config):
        train_sources, val_sources = (list(map(tags.naming_rows, each)) for each in (train_sources, val_sources))
    stored_sources = [] if config.streaming else train_sources

    clear_unused_images(may_add=encoder.images is not None)
    train, val, report, shows_images = None, None, DataReport(), False
    if stored_sources or val_sources:
        with cached_folder(
            cache_key(config, tokenizer, encoder, stored_sources, val_sources),
            lambda folder: build_store(folder, config, encoder, stored_sources, val_sources),
            keep=config.load_from_cache_file,
            is_current=image_files_are_unchanged,
        ) as folder:
            train, val, report = open_store(folder)
            shows_images = has_images(folder)
    for samples, sources in ((train, train_sources), (val, val_sources or train_sources)):
        if samples is None:
            continue
        datasets = {part.name: source.name for source in reversed(sources) for part in source.parts}
        samples.files = [(datasets.get(file, file), file) for file in report.files]
        longest = int(samples.lengths.argmax())
        file, line = samples.origin(longest)
        where = place(report.files[file], line)
        require_within_budget(int(samples.lengths[longest]), where, config.max_tokens_per_microbatch)

    trained = TrainedFormat(encoder.formats)
    for dataset in report.datasets:
        trained.add(dataset.end_tokens, dataset.tools_as_text)
    live: Iterable[Sample] | None = None
    names, mix = [source.name for source in train_sources], None
    if not train_sources:
        live, fingerprint = (), ""
    elif train is None:
        live = LiveSamples(config, encoder, train_sources, trained)
        first, report.datasets[:0] = live.preview()
        report.desirable, report.undesirable = (sum(row.label is label for row in first) for label in (True, False))
        shows_images = live.expects_images = shows_images or any(row.images for row in first)
        fingerprint = streamed_fingerprint(train_sources, first)
        report.mix = streamed_summary_lines(names, config) if config.interleave_prob else []
    else:
        report.train_rows, fingerprint = len(train), train.fingerprint
        report.desirable, report.undesirable = train.label_counts()
        if config.interleave_prob:
            mix = Mix(_spans(report.datasets[: len(names)]), config.interleave_prob, config.stopping_strategy)
            report.mix = mix.summary_lines(names, train.lengths)
            report.desirable, report.undesirable = mix.label_counts(train)
            # A row that moves from one dataset's end to the next one's start changes the order.
            fingerprint += "".join(f"-{len(span)}" for span in mix.spans)
    report.val_rows, report.val_names = len(val or ()), dataset_names(config.val_dataset)
    val_datasets = dict(zip(report.val_names, _spans(report.datasets[len(train_sources) :]), strict=False))
    report.warnings = _warnings(config, tokenizer, report, train_sources + val_sources)
    report.warnings += _image_warnings(config, encoder.images, shows_images)
    return PreparedData(
        train, val, report, fingerprint, max_length, trained, live, encoder.tree_budget, shows_images, val_datasets, mix
    )


def _spans(datasets: Sequence[DatasetReport]) -> list[range]:
    """Where each dataset lies in a set that holds them one after another."""
    return list(starmap(range, pairwise(accumulate((each.samples for each in datasets), initial=0))))


def _use_processor_template(config: TrainConfig, tokenizer: Any, sources: Sequence[Source]) -> None:
    """Older folders keep the template for images apart, and a run on text alone keeps the tokenizer's."""
    processor = image_processor_of(tokenizer)
    if not processor or config.chat_template or processor.chat_template in (None, tokenizer.chat_template):
        return
    renames = plain_renames(config.columns)
    rows = (row for source in sources for _, _, row in islice(source.records(renames), PREVIEW_ROWS))
    # An adapter's own tokenizer has the template that it was trained with.
    if Path(tokenizer.name_or_path) == processor.folder and any(
        mentions_images(rename(row, renames)) for row in rows if isinstance(row, dict)
    ):
        tokenizer.chat_template = processor.chat_template


def streamed_fingerprint(sources: Sequence[Source], first: Sequence[Sample]) -> str:
    files = [[source.size, *(part.version(quick=True) for part in source.parts)] for source in sources]
    records = (trained_part(to_record(sample)) for sample in first)
    return hashlib.sha256(json.dumps(files).encode() + b"".join(records)).hexdigest()


def cache_key(
    config: TrainConfig, tokenizer: Any, encoder: RowEncoder, train: Sequence[Source], val: Sequence[Source]
) -> str:
    described: list[Any] = [
        [__version__, version("transformers"), version("tokenizers"), version("trl")],
        config.model_dump(include=_FLAGS_THAT_SHAPE_ROWS) | config.template_switches,
        [encoder.kind, encoder.keeps_ending, encoder.max_length, encoder.system, encoder.placeholders],
        [tokenizer.backend_tokenizer.to_str(), tokenizer.chat_template, tokenizer.special_tokens_map],
        # Names are part of the key because the stored report cites them.
        [
            [
                [source.name, source.size, [(part.name, part.version(quick=False)) for part in source.parts]]
                for source in group
            ]
            for group in (train, val)
        ],
    ]
    if len(val) > 1 or config.interleave_prob:
        described.append("samples of each dataset")
    if encoder.makes_trees:
        described.append(["prefix trees", encoder.tree_budget])
    if isinstance(encoder, ClassificationEncoder):
        described.append([encoder.labels.names, encoder.labels.problem_type])
    if config.enable_channel_loss:
        described.append("channels")
    if isinstance(encoder, DistillationEncoder):
        described.append(["teacher", config.reads_dataset_answers, config.names_teacher])
    if tags := TeacherTags.of(config):
        described.append([tags.column, tags.known])
    if encoder.images:
        described.append(encoder.images.cache_key())
    if encoder.plays_episodes:
        described.append([encoder.needs_prompt, getattr(tokenizer, "response_template", None)])
    return hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()[:32]


def _image_warnings(config: TrainConfig, processor: ImageProcessor | None, shows_images: bool) -> list[str]:
    if processor and (shows_images or config.plays_episodes):
        return processor.warnings()
    given = [name for name in ("max_pixels", "model_kwargs", "fetch_image_urls") if getattr(config, name)]
    return [f"--{name} has no effect, because no row has an image." for name in given]


def _warnings(config: TrainConfig, tokenizer: Any, report: DataReport, sources: Sequence[Source]) -> list[str]:
    warnings = [warning for dataset in report.datasets for warning in dataset.warnings()]
    if bool(report.desirable) != bool(report.undesirable):
        present = "desirable" if report.desirable else "undesirable"
        warnings.append(f"Every training row is labelled {present}; the model learns best from both classes.")
    warnings += [warning for source in sources for warning in source.warnings()]
    for name in ("chat_template", "split_answers"):
        if getattr(config, name) is not None and not config.use_chat_template:
            warnings.append(f"--{name} has no effect, because --use_chat_template is off.")
    if config.split_answers and "all" in config.loss_scale.split("+"):
        warnings.append("--split_answers has no effect, because --loss_scale all trains each chat as one text.")
    if config.response_prefix is not None and config.task_spec.base_task == "rm" and config.use_chat_template:
        warnings.append("--response_prefix has no effect, because a reward model generates nothing.")
    if any("\\n" in text for text in (config.response_prefix or "", *config.stop_words)):
        warnings.append(
            "--response_prefix or --stop_words holds a backslash and an n. For a newline, write $'...\\n' in the shell."
        )
    for name in config.template_switches:
        if not (config.use_chat_template and name in str(tokenizer.chat_template)):
            warnings.append(f"--{name} has no effect, because no chat template in use has that switch.")
    if config.plays_episodes and "last_round" in (scale := config.loss_scale.split("+")) and len(scale) > 1:
        warnings.append("--loss_scale only selects the last round, because a turn's sampled tokens are trained alike.")
    if config.streaming and config.dataset_num_proc > 1:
        warnings.append("--dataset_num_proc has no effect on streamed rows: each rank tokenises them as it goes.")
    return warnings
