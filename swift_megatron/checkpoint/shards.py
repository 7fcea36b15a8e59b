"""Writes blocks as a Megatron-Core `torch_dist` checkpoint, with an index that needs no unpickling.

`dist_checkpointing.save` is not called whole: 0.16 copies every view before writing from forked processes, and all
versions talk on the default process group, which a background thread must leave to training.
"""

import json
import os
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.dist_checkpointing.core import CheckpointingConfig, save_config
from megatron.core.dist_checkpointing.strategies.torch import MCoreSavePlanner, mcore_to_pyt_state_dict
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.storage import WriteResult

from swift_megatron.checkpoint.blocks import TensorBlock
from swift_megatron.models.files.manifest import Listing, list_files
from swift_megatron.models.files.shard_files import INDEX_FILE, SHARDS, StoredBlock


def write_shards(blocks: Iterable[TensorBlock], folder: Path, group: dist.ProcessGroup) -> Listing:
    """Collective on `group`; a failure to write is raised on every rank. Gives all ranks' shard files."""
    tensors: dict[str, list[ShardedTensor]] = defaultdict(list)
    for block in blocks:
        data = block.data
        tensors[block.key].append(
            ShardedTensor(block.key, data, data.dtype, tuple(data.shape), block.shape, block.offset, None)
        )
    try:
        metadata = dcp.save(
            mcore_to_pyt_state_dict(tensors),
            storage_writer=_Writer(folder / SHARDS),
            planner=MCoreSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False),
            process_group=group,
        )
    except dcp.CheckpointException as error:
        raise next(iter(error.failures.values()))[0] from None
    listings: list[Any] = [None] * group.size()
    dist.all_gather_object(listings, list_files(folder, (folder / SHARDS).glob(f"__{group.rank()}_*.distcp")), group)
    if group.rank() == 0:
        (folder / INDEX_FILE).write_text(json.dumps(_index(metadata), separators=(",", ":")))
        # Megatron's own loader looks for these two.
        save_config(CheckpointingConfig("torch_dist", 1), str(folder / SHARDS))
        torch.save({}, folder / SHARDS / "common.pt")
    return {name: file for listing in listings for name, file in listing.items()}


class _Writer(dcp.FileSystemWriter):
    """Has one block on the host at a time. torch's own (2.11 to 2.16) keeps them all until the file is closed."""

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> torch.futures.Future[list[WriteResult]]:
        name, results = f"{plan.storage_data.prefix}0.distcp", []
        with Path(self.path, name).open("wb") as file:
            for item in plan.items:
                start = file.tell()
                _write_block(planner.resolve_data(item), file)
                place = _StorageInfo(name, start, file.tell() - start)
                results.append(WriteResult(item.index, place.length, place))
            file.flush()
            os.fsync(file.fileno())
        written: torch.futures.Future[list[WriteResult]] = torch.futures.Future()
        written.set_result(results)
        return written

    def finish(self, metadata: dcp.Metadata, results: list[list[WriteResult]]) -> None:
        # torch 2.11 notes where the blocks lie only in a copy of the metadata that `save` returns.
        metadata.storage_data = {result.index: result.storage_data for of_rank in results for result in of_rank}
        super().finish(metadata, results)

    @property
    def checkpoint_id(self) -> str:
        """It is pickled into `.metadata`, where Megatron's loader refuses Python 3.13's Path."""
        return str(self.path)


def _write_block(data: Any, file: IO[bytes]) -> None:
    try:
        # torch.save stores all of a view's buffer. DLPack gives a view a storage of its own size, without a copy.
        torch.save(data.detach().cpu() if data.is_cuda else torch.from_dlpack(data.detach()), file)
    except RuntimeError as error:
        # torch.save hides a full disk behind a complaint about the archive's length.
        raise (error.__context__ or error) from None


def _index(metadata: Any) -> dict[str, Any]:
    places = {(index.fqn, tuple(index.offset)): place for index, place in metadata.storage_data.items()}

    def describe(key: str, chunk: Any) -> dict[str, Any]:
        place = places[key, tuple(chunk.offsets)]
        return asdict(StoredBlock([*chunk.offsets], [*chunk.sizes], place.relative_path, place.offset, place.length))

    return {
        key: {
            "dtype": str(tensor.properties.dtype).removeprefix("torch."),
            "shape": list(tensor.size),
            "blocks": [describe(key, chunk) for chunk in tensor.chunks],
        }
        for key, tensor in metadata.state_dict_metadata.items()
    }
