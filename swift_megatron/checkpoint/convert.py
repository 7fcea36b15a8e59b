"""`megatron export`: one model or adapter from either format to either, on one CPU process."""

import dataclasses
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from swift_megatron.checkpoint.adapter_origin import ORIGIN_FILE, AdapterOrigin
from swift_megatron.checkpoint.blocks import TensorBlock, weight_blocks
from swift_megatron.checkpoint.shards import write_shards
from swift_megatron.checkpoint.writer import seal
from swift_megatron.config import TrainConfig
from swift_megatron.data.tokenize.tokenizer import load_tokenizer
from swift_megatron.data.tokenize.tokens import text_vocab_size
from swift_megatron.errors import RunError
from swift_megatron.models.export import save_adapter, save_model
from swift_megatron.models.files.description import LABELS_FILE
from swift_megatron.models.files.manifest import MANIFEST_FILE
from swift_megatron.models.files.rope_scaling import RopeScaling
from swift_megatron.models.files.shard_files import POLICY_WEIGHTS, SHARDS
from swift_megatron.models.labels import stored_labels
from swift_megatron.models.lora.adapter import Adapter
from swift_megatron.models.model import ShardedModel
from swift_megatron.models.source import ModelSource
from swift_megatron.models.weights.full_tensors import MergedWeights
from swift_megatron.parallel.topology import Topology
from swift_megatron.utils.system import DISK_REMEDY, os_errors_as

# An earlier export's weights would shadow the new ones, or be mixed with them.
_WEIGHT_FILES = [
    *("model*.safetensors*", "adapter_model.safetensors", "adapter_config.json"),
    *("pytorch_model*.bin*", "adapter_model.bin"),
    *(MANIFEST_FILE, ORIGIN_FILE, LABELS_FILE, SHARDS),
]


@dataclass(frozen=True)
class ExportInput:
    """A model, perhaps with an adapter, checked but not loaded."""

    config: TrainConfig
    source: ModelSource
    tokenizer: Any
    origin: AdapterOrigin | None = None

    @classmethod
    def find(cls, config: TrainConfig, adapter_folder: Path | None) -> "ExportInput":
        origin = AdapterOrigin.read(adapter_folder) if adapter_folder else None
        if origin and not (config.rope_scaling or config.max_model_len):
            # PEFT's config has no place for it, but the adapter was trained with it.
            config = config.replace(rope_scaling=origin.rope_scaling, max_model_len=origin.max_model_len)
        trusted, scaling = config.trust_remote_code, RopeScaling.of(config)
        source = ModelSource.find(config.model, "--model", trust_remote_code=trusted, scaling=scaling)
        if adapter_folder is None:
            return cls(config, source, load_tokenizer(config, source.folder))
        adapter = Adapter.read(adapter_folder, "--adapters")
        if adapter.description.json("adapter_config.json").get("task_type") == "SEQ_CLS":
            source = source.with_scalar_head(stored_labels(source, adapter))
        for name in [name for name in adapter.files.shapes if ".lora_A." in name][:1]:
            config = config.replace(lora_dtype=str(adapter.files.read(name).dtype).removeprefix("torch."))
        tokenizer = load_tokenizer(config, source.tokenizer_folder(adapter))
        if layers := source.mtp_layers_in(adapter):
            source = source.with_mtp(layers)
        source = source.with_room_for(text_vocab_size(tokenizer)).with_adapter(adapter)
        return cls(config, source, tokenizer, origin)

    @property
    def dtype(self) -> torch.dtype:
        """An adapter's run may have had more precision than its base, and a small update needs it."""
        return getattr(torch, self.config.torch_dtype or (self.origin or self.source.architecture).dtype)

    def in_float32(self) -> "ExportInput":
        return dataclasses.replace(self, config=self.config.replace(torch_dtype="float32", lora_dtype=None))

    def load(self, topology: Topology) -> ShardedModel:
        return ShardedModel(self.source, self.config, topology, self.dtype, trainable=True)


def convert(given: ExportInput, topology: Topology, output: Path, *, to_mcore: bool, merge: bool) -> None:
    """Nothing reaches `output` before all of it is written."""
    model = given.load(topology)
    for files in given.source.tensor_files():
        # Loading has not read a file that holds only untrained tensors.
        for path in sorted(files.unchecked):
            files.check(path)
        files.require_unchanged()
    with os_errors_as(RunError, f"Could not write {output}", DISK_REMEDY):
        output.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{output.name}.partial-", dir=output.parent) as scratch:
            draft = Path(scratch, output.name)
            write = save_adapter if model.source.adapter and not merge else save_model
            write(model, given.tokenizer, draft, weights=not to_mcore)
            if given.origin and not merge:
                given.origin.write(draft)
            shards = {}
            if to_mcore:
                assert dist.group.WORLD is not None
                blocks = _merged_blocks(model) if merge else list(weight_blocks("policy", model))
                shards = write_shards(blocks, draft, dist.group.WORLD)
            seal(draft, shards)
            _move_in(draft, output)


def _merged_blocks(model: ShardedModel) -> list[TensorBlock]:
    merged = MergedWeights(model)
    for name in merged.infos:
        whole = merged.gather(name)
        for shard in (shard for shard in model.shards if shard.name == name):
            shard.local.copy_(whole[shard.block])
    return [
        TensorBlock(POLICY_WEIGHTS + shard.name, shard.shape, shard.offset, shard.local, True) for shard in model.shards
    ]


def _move_in(draft: Path, output: Path) -> None:
    if not output.exists():
        draft.rename(output)
        return
    for pattern in (*_WEIGHT_FILES, *(path.name for path in draft.iterdir() if path.is_dir())):
        for path in output.glob(pattern):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    for path in list(draft.iterdir()):
        shutil.move(path, output / path.name)
