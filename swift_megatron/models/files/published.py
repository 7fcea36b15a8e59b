"""A checkpoint as it is published: where it holds each tensor of a spec, and what else it holds."""

from __future__ import annotations

import copy
import dataclasses
import itertools
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from swift_megatron.errors import CheckpointError, ModelError
from swift_megatron.models.blocks.base import Shape
from swift_megatron.models.files.conversions import Conversion, Converted, ConvertedFiles, Copied, Renamed, Stacked
from swift_megatron.models.files.description import write_json
from swift_megatron.models.files.mtp_tensors import MtpTensors, stored_as
from swift_megatron.models.files.quantised import DequantisedFiles
from swift_megatron.models.files.shard_files import SHARDS, ShardFiles
from swift_megatron.models.files.skeleton import Skeleton
from swift_megatron.models.files.tensor_files import TensorFiles, TensorInfo, write_tensors
from swift_megatron.models.spec import EMBEDDING, HEAD, ModelSpec
from swift_megatron.models.weights.mapping import MISMATCH, check_tensors, tensor_shapes

if TYPE_CHECKING:
    import torch
    from torch import Tensor

# A checkpoint without safetensors has the spec's names. These two files let it be exported in its source's form.
FORM_FILE, _UNTRAINED = f"{SHARDS}/published.json", "untrained"
_FORM_VERSION = 1
# Buffers that older releases of transformers stored, and that newer ones compute.
STALE = ("rotary_emb.inv_freq", ".position_ids", ".masked_bias")


class PublishedForm:
    """Found from names and shapes alone.

    Attributes:
        shapes: Of the spec's tensors that are stored. A tensor that has no place is listed under its stored name.
        untrained: The stored tensors that training does not use, such as a vision tower's.
        mtp: The conversions that give what the source stores for multi-token-prediction layers, if those are trained.
        tower: Those of the vision tower and its aligner, if they are built.
    """

    def __init__(
        self, stored: dict[str, Shape], files: TensorFiles, skeleton: Skeleton, architecture: ModelSpec
    ) -> None:
        """`files` holds at least the untrained ones of `stored`."""
        self._stored, self._files, self.skeleton = stored, files, skeleton
        self.conversions: dict[str, Conversion] = {}
        self.shapes: dict[str, Shape] = {}
        self.untrained: list[str] = []
        self.mtp: dict[str, Conversion] = {}
        self.tower: dict[str, Conversion] = {}
        self._ours = {skeleton.live_name(name): name for name in tensor_shapes(architecture)}
        self._known = dict.fromkeys([*skeleton.shapes, *skeleton.computed_buffers, *self._ours], True)
        self._place_all()

    def files(self) -> ConvertedFiles:
        return ConvertedFiles(self._files, self.conversions, self.shapes)

    def with_mtp(self, architecture: ModelSpec) -> tuple[PublishedForm, ConvertedFiles]:
        """The form in which `architecture` trains its multi-token-prediction layers, and those that are stored."""
        mtp, form = architecture.trained_mtp, copy.copy(self)
        assert mtp is not None
        ends = {name: getattr(self.conversion(name), "stored", name) for name in (EMBEDDING, HEAD)}
        prefix = ends[EMBEDDING].removesuffix(EMBEDDING.removeprefix("model."))
        found = MtpTensors.find(mtp, self._files, self.untrained, prefix)
        form.mtp, form.conversions = dict(found.conversions), self.conversions | found.conversions
        replaced = set(found.stored)
        for (name, stored), own in zip(ends.items(), mtp.names.copies, strict=False):
            copies = tuple(stored_as(f"{joint}.{own}.weight", prefix) for joint in mtp.joints)
            replaced.update(copies)
            if name == EMBEDDING or not architecture.tied:
                form.mtp[name], form.conversions[name] = Copied(name, copies), Copied(name, (stored, *copies))
        form.untrained = [name for name in self.untrained if name not in replaced]
        form._stored = {name: shape for name, shape in self._stored.items() if name not in replaced}
        return form, ConvertedFiles(self._files, found.conversions, found.shapes)

    def with_tower(self, wanted: dict[str, Shape]) -> tuple[PublishedForm, ConvertedFiles]:
        """The form in which these tensors are a part of the model, and the tensors."""
        live = {self.skeleton.converted(stored, self._known)[0]: stored for stored in self.untrained}
        found = {name: live[name] for name in wanted if name in live}
        shapes = {name: self._files.shapes[stored] for name, stored in found.items()}
        check_tensors(self._files.folder, shapes, wanted, MISMATCH)
        form = copy.copy(self)
        form.tower = {name: Renamed(name, stored) for name, stored in found.items()}
        form.conversions = self.conversions | form.tower
        taken = set(found.values())
        form.untrained = [name for name in self.untrained if name not in taken]
        return form, ConvertedFiles(self._files, form.tower, shapes)

    def conversion(self, name: str) -> Conversion:
        """A tensor that the source lacks, such as a head that is no longer tied, gets transformers' own name."""
        return self.conversions.get(name) or Renamed(name, self.skeleton.live_name(name))

    def hold(self) -> None:
        """Keep the untrained tensors readable, even if their files are removed while the run goes on."""
        self._files.hold(self.untrained)

    def untrained_infos(self, dtype: torch.dtype) -> list[TensorInfo]:
        """`dtype` is for those that were quantised, since a saved config has no quantization_config."""
        import torch

        files = self._files
        quantised = files.is_quantised if isinstance(files, DequantisedFiles) else lambda name: False
        return [
            (name, dtype if quantised(name) else getattr(torch, files.dtypes[name]), files.shapes[name])
            for name in self.untrained
        ]

    def untrained_tensors(self, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        return ((name, self._files.read(name).to(own)) for name, own, _ in self.untrained_infos(dtype))

    def write(
        self,
        folder: Path,
        dtype: torch.dtype,
        infos: Sequence[TensorInfo] = (),
        tensors: Iterable[tuple[str, Tensor]] = (),
    ) -> None:
        """Beside shards. A reader takes the given `tensors` for untrained ones too."""
        (folder / SHARDS).mkdir(parents=True, exist_ok=True)
        shapes = self._stored | {name: shape for name, _, shape in infos}
        write_json(folder / FORM_FILE, {"version": _FORM_VERSION, "shapes": shapes})
        if infos := [*infos, *self.untrained_infos(dtype)]:
            write_tensors(folder / SHARDS, _UNTRAINED, infos, itertools.chain(tensors, self.untrained_tensors(dtype)))

    @classmethod
    def beside(cls, shards: ShardFiles, skeleton: Skeleton, architecture: ModelSpec) -> PublishedForm:
        path = shards.folder / FORM_FILE
        shards.manifest.check_contents([FORM_FILE])
        form = json.loads(path.read_bytes())
        if form["version"] > _FORM_VERSION:
            raise CheckpointError(f"{path} has format version {form['version']}. Upgrade swift_megatron.")
        files: TensorFiles = shards
        if (name := f"{SHARDS}/{_UNTRAINED}.safetensors") in shards.manifest.files:
            shards.manifest.check_contents([name])
            files = TensorFiles(path.parent, _UNTRAINED)
        return cls({name: tuple(shape) for name, shape in form["shapes"].items()}, files, skeleton, architecture)

    def _place_all(self) -> None:
        from transformers.core_model_loading import dot_natural_key

        skeleton, ours = self.skeleton, self._ours
        groups: dict[str, list[tuple[str, str]]] = defaultdict(list)
        converters, rest = {}, {}
        for stored in sorted(self._stored, key=dot_natural_key):
            live, converter, pattern = skeleton.converted(stored, self._known)
            own = live if converter is None or live in ours else skeleton.renamed(stored, self._known)
            if own in ours and (converter is None or own != live):
                self._add_whole(stored, own)
            elif (live in ours or live in skeleton.stacks) and (converter is None or _only_transposes(converter)):
                self._add_stack(stored, live, converter)
            elif live in ours and pattern:
                groups[live].append((stored, pattern))
                converters[live] = converter
            else:
                rest[stored] = live
        for live, group in groups.items():
            self._add_group(live, converters[live], group)
        for stored, live in rest.items():
            self._place_other(stored, live)

    def _add(self, conversion: Conversion, stored: str, shapes: list[Shape]) -> None:
        for name, shape in zip(conversion.names, shapes, strict=True):
            if name in self.conversions:
                raise ModelError(f"{self._files.folder} holds {name} twice, the second time in {stored}. {MISMATCH}")
            self.conversions[name], self.shapes[name] = conversion, shape

    def _add_whole(self, stored: str, live: str) -> None:
        name, shape = self._ours[live], self._stored[stored]
        if live in self.skeleton.transposed and len(shape) == 2:
            self._add(Stacked(stored, shape, {name: tuple(map(range, shape))}, transposed=True), stored, [shape[::-1]])
        else:
            self._add(Renamed(name, stored), stored, [shape])

    def _add_stack(self, stored: str, live: str, converter: Any) -> None:
        shape = self.skeleton.shapes[live]
        stack = self.skeleton.stacks.get(live) or Stacked(live, shape, {self._ours[live]: tuple(map(range, shape))})
        stack = dataclasses.replace(stack, stored=stored)
        if converter and not (converter.operations[0].check_dims and self._stored[stored] == shape):
            stack = stack.transpose(stored)
        check_tensors(self._files.folder, {stored: self._stored[stored]}, {stored: stack.shape}, MISMATCH)
        self._add(stack, stored, [stack.shape_of(name) for name in stack.names])

    def _add_group(self, live: str, converter: Any, group: list[tuple[str, str]]) -> None:
        import torch

        group.sort(key=lambda each: converter.source_patterns.index(each[1]))
        conversion, first = Converted(converter, group, live, self.skeleton.model), group[0][0]
        try:
            results = conversion.results(torch.empty(self._stored[name], device="meta") for name, _ in group)
            conversion = dataclasses.replace(conversion, names=[self._ours[name] for name in results])
            # Otherwise the first save would be the first to find that there is no way back.
            list(conversion.write(results.values()))
        except (RuntimeError, ValueError, KeyError, IndexError, AttributeError, NotImplementedError) as error:
            raise ModelError(
                f"{self._files.folder}: {first} and the tensors that go with it cannot be converted to {live} and "
                f"back ({error}). {MISMATCH}"
            ) from None
        self._add(conversion, first, [tuple(result.shape) for result in results.values()])

    def _place_other(self, stored: str, live: str) -> None:
        skeleton = self.skeleton
        tied = [self._ours[name] for name in sorted(skeleton.tied.get(live, ())) if name in self._ours]
        if tied and tied[0] not in self.conversions:
            self._add(Renamed(tied[0], stored), stored, [self._stored[stored]])
        elif live in skeleton.tower:
            self.untrained.append(stored)
        elif tied or stored.endswith(STALE) or live in skeleton.computed_buffers:
            return
        elif skeleton.ignores(stored, live):
            self.untrained.append(stored)
        else:
            # Some reward models hold the head of the model that they came from, which the caller lets pass.
            self.shapes["lm_head.weight" if live.endswith("lm_head.weight") else stored] = self._stored[stored]


def _only_transposes(converter: Any) -> bool:
    """Whether it swaps the last two axes of a stack of matrices, and does nothing else."""
    operation, *others = converter.operations
    return not others and type(operation).__name__ == "Transpose" and {operation.dim0, operation.dim1} == {1, 2}
