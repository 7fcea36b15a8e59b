"""Everything needed to load one model, found and checked before any weight is read."""

import dataclasses
import functools
import hashlib
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from swift_megatron.config import TrainConfig
from swift_megatron.errors import ConfigError, ModelError
from swift_megatron.models.families import FAMILIES, describe_or_refuse
from swift_megatron.models.files.conversions import Conversion, Renamed
from swift_megatron.models.files.description import Description
from swift_megatron.models.files.locate import find_model, lasting_name
from swift_megatron.models.files.model_config import classifier_name, quantization_config, read_config
from swift_megatron.models.files.published import FORM_FILE, STALE, PublishedForm
from swift_megatron.models.files.quantised import DequantisedFiles
from swift_megatron.models.files.rope_scaling import RopeScaling
from swift_megatron.models.files.shard_files import ShardFiles, open_tensors
from swift_megatron.models.files.skeleton import Skeleton
from swift_megatron.models.files.tensor_files import JoinedFiles, TensorFiles, UnreadFiles
from swift_megatron.models.files.wrappers import is_wrapper
from swift_megatron.models.flops import backward_passes
from swift_megatron.models.freezing import Freezing
from swift_megatron.models.lora.adapter import PEFT_PREFIX, Adapter
from swift_megatron.models.lora.peft_format import peft_config
from swift_megatron.models.lora.peft_names import stored_names
from swift_megatron.models.lora.stacked_experts import factor_stacks, peft_converts_experts, stacked_in, with_stacks
from swift_megatron.models.lora.targets import FactorSpec, LoraTargets, check_adapter
from swift_megatron.models.spec import HEAD, ModelSpec
from swift_megatron.models.vision.families import VISION_FAMILIES
from swift_megatron.models.vision.spec import VisionSpec, part_of
from swift_megatron.models.weights.mapping import MISMATCH, check_tensors, end_names, modules, tensor_shapes
from swift_megatron.types import Labels


@dataclass(frozen=True)
class ModelSource:
    """A model's files, and the architecture to build, which may differ from theirs in head, tying and vocabulary.

    Attributes:
        files: Its tensors, under the names and in the forms that `architecture` gives them.
        lasting_name: Finds the same files from any directory.
        config: That of config.json. In a vision-language model, `architecture.hf_config` is only a part of it.
        form: How the source stores its tensors, unless it has just those of `architecture`.
        labels: What a classifier's outputs mean, where that may differ from what `config` says.
        frozen: The tensors that a training without an adapter leaves alone.
    """

    name: str
    files: TensorFiles
    architecture: ModelSpec
    adapter: Adapter | None = None
    description: Description = Description()
    lasting_name: str = ""
    config: Any = field(default=None, repr=False)
    form: PublishedForm | None = None
    labels: Labels | None = None
    frozen: frozenset[str] = field(default=frozenset(), repr=False)

    @classmethod
    def find(
        cls,
        name: str,
        flag: str,
        *,
        trust_remote_code: bool = False,
        scaling: RopeScaling | None = None,
        revision: str | None = None,
    ) -> "ModelSource":
        # The config comes first, so that an unsupported model is refused before its weights download.
        source = cls.outline(name, flag, trust_remote_code=trust_remote_code, scaling=scaling, revision=revision)
        source = source.with_files(find_model(name, flag, revision=revision))
        if source.form:
            source.form.hold()
        files, ends = source.files, end_names(source.architecture)
        both_stored = {*ends} <= files.shapes.keys()
        if source.architecture.tied and both_stored and not files.read(ends[0]).equal(files.read(ends[1])):
            return source.changed(tied=False)
        return source

    @classmethod
    def outline(
        cls,
        name: str,
        flag: str,
        *,
        trust_remote_code: bool = False,
        scaling: RopeScaling | None = None,
        revision: str | None = None,
    ) -> "ModelSource":
        """From the small files alone."""
        folder = find_model(name, flag, weights=False, revision=revision)
        config = read_config(folder, flag, FAMILIES, trust_remote_code=trust_remote_code)
        description = Description.read(folder)
        if scaling:
            keys, config = scaling.applied(description.json("config.json"), config)
            description = description.with_json("config.json", keys)
        architecture = describe_or_refuse(config, folder)
        return cls(name, UnreadFiles(folder), architecture, None, description, lasting_name(name, folder), config)

    def with_files(self, folder: Path) -> "ModelSource":
        """Reads the headers of the weights in `folder`, and checks that they fit."""
        files, form = open_tensors(folder), None
        if isinstance(files, ShardFiles):
            if FORM_FILE in files.manifest.files:
                form = PublishedForm.beside(files, self.skeleton, self.architecture)
                # The form has these too, as they are published.
                beside = {name for name in files.shapes if self._mtp_layers([name]) or self._in_tower(name)}
                files.shapes = {name: shape for name, shape in files.shapes.items() if name not in beside}
        else:
            if quantisation := quantization_config(self.description.json("config.json")):
                files = DequantisedFiles(files, quantisation)
            if not self._has_own_form(files):
                form = PublishedForm(files.shapes, files, self.skeleton, self.architecture)
                files = form.files()
        source = dataclasses.replace(self, files=files, form=form)
        source.check_tensors()
        return source

    def _has_own_form(self, files: TensorFiles) -> bool:
        """Saves importing transformers' model. A hosted type may have a converter that keeps a tensor's name."""
        names = {name for name in files.shapes if not name.endswith(STALE)} - {HEAD}
        return self.config.model_type in FAMILIES and names <= tensor_shapes(self.architecture).keys()

    @functools.cached_property
    def skeleton(self) -> Skeleton:
        return self.form.skeleton if self.form else Skeleton(self.config, self.architecture)

    @property
    def is_wrapper(self) -> bool:
        """Whether the text model is a part of a vision-language model."""
        return is_wrapper(self.config)

    @property
    def folder(self) -> Path:
        return self.files.folder

    def tokenizer_source(self, adapter: Adapter | None) -> Description:
        """An adapter's own tokenizer comes first: its training may have added tokens or changed the template."""
        return adapter.description if adapter and adapter.description.has_tokenizer else self.description

    def tokenizer_folder(self, adapter: Adapter | None) -> Path:
        return self.tokenizer_source(adapter).folder

    def changed(self, **changes: object) -> "ModelSource":
        """The same files in an architecture with `changes`."""
        return dataclasses.replace(self, architecture=dataclasses.replace(self.architecture, **changes))  # type: ignore[arg-type]

    def with_room_for(self, ids: int) -> "ModelSource":
        return self.changed(vocab_size=max(self.architecture.vocab_size, ids))

    def with_scalar_head(self, labels: Labels | None = None) -> "ModelSource":
        """With a score for each of a classifier's `labels`, or else with the one of a reward model or a critic."""
        count, own = len(labels.names) if labels else 1, self.architecture
        if own.head == "scalar" and own.num_labels != count:
            raise ModelError(
                f"{self.name} is a classifier with num_labels = {own.num_labels}, and a head with {count} is needed "
                "here. Give a language model, or a classifier with that many labels."
            )
        return dataclasses.replace(self.changed(head="scalar", tied=False, num_labels=count), labels=labels)

    @property
    def cannot_see(self) -> str | None:
        """Why it cannot read images, as a clause, or None if it can."""
        kind = f"model_type {self.config.model_type!r}"
        if self.config.model_type not in VISION_FAMILIES:
            return f"{kind} is none of those that read images here ({', '.join(sorted(VISION_FAMILIES))})"
        if getattr(self.config, "vision_config", None) is None:
            return "its config.json has no vision_config"
        return f"its text model, of {kind}, runs on transformers' layers" if self.architecture.hosting else None

    def with_vision(self, processor: Any) -> "ModelSource":
        """With its tower and aligner. Without a `processor` they can only be loaded and saved."""
        family = VISION_FAMILIES[self.config.model_type](self.config)
        vision = VisionSpec.of(family, self.skeleton.model.model, processor)
        source = dataclasses.replace(self, architecture=family.text_model(self.architecture)).changed(vision=vision)
        if isinstance(self.files, UnreadFiles):
            return source
        form = self.form or PublishedForm(self.files.shapes, self.files, self.skeleton, self.architecture)
        form, tower = form.with_tower({name: shape for each in vision.weights for name, shape in each.shapes.items()})
        return dataclasses.replace(source, form=form, files=JoinedFiles(self.files, tower))

    def adapts_tower(self, adapter: Adapter | None) -> bool:
        """Whether a saved adapter reaches into the tower or the aligner."""
        if not (adapter and adapter.folder) or self.cannot_see:
            return False
        return any(self._in_tower(name.removeprefix(PEFT_PREFIX)) for name in adapter.files.shapes)

    def _in_tower(self, tensor: str) -> bool:
        family = VISION_FAMILIES.get(self.config.model_type)
        return family is not None and part_of(family, tensor) != "llm"

    def with_mtp(self, depths: int, *, shared: bool = False) -> "ModelSource":
        """With its multi-token-prediction layers. Those that the files lack are new."""
        mtp = self.architecture.mtp
        if mtp is None:
            raise ConfigError(
                "--mtp_num_layers needs a family that publishes multi-token-prediction layers: DeepSeek-V3, "
                f"GLM-4 MoE, Qwen3-Next or Qwen3.5. {self.name} (model_type {self.config.model_type!r}) "
                + ("runs on transformers' layers" if self.architecture.hosting else "is none of these")
                + ". Remove it."
            )
        if shared and (stored := getattr(self.architecture.hf_config, mtp.count_key, None) or 0) > 1:
            raise ConfigError(f"--mtp_shared_weights trains one layer, but {self.name} has {stored}. Remove it.")
        source = self.changed(mtp=dataclasses.replace(mtp, depths=depths, shared=shared))
        if isinstance(self.files, UnreadFiles):
            return source
        form = self.form or PublishedForm(self.files.shapes, self.files, self.skeleton, self.architecture)
        form, layers = form.with_mtp(source.architecture)
        return dataclasses.replace(source, form=form, files=JoinedFiles(self.files, layers))

    def new_mtp_layers(self) -> list[str]:
        """Those that start from the seed."""
        mtp = self.architecture.trained_mtp
        if mtp is None or isinstance(self.files, UnreadFiles):
            return []
        return [name for name in mtp.layers if not any(each.startswith(f"{name}.") for each in self.files.shapes)]

    def mtp_layers_in(self, adapter: Adapter) -> int:
        """How many multi-token-prediction layers a saved adapter reaches into."""
        names = stored_names(adapter, self.architecture) if adapter.folder else ()
        return self._mtp_layers(name.removeprefix(PEFT_PREFIX) for name in names)

    def _mtp_layers(self, tensors: Iterable[str]) -> int:
        mtp = self.architecture.mtp
        return max(map(mtp.layers_needed, tensors), default=0) if mtp else 0

    def _check_mtp_under(self, adapter: Adapter) -> None:
        mtp = self.architecture.mtp
        if mtp and (needed := self.mtp_layers_in(adapter)) > len(mtp.layers):
            raise ModelError(
                f"The adapter in {adapter.folder} also adapts multi-token-prediction layers. Train it on with "
                f"`megatron sft --mtp_num_layers {needed}`, or merge it with `megatron export --merge_lora true` and "
                "use the merged model."
            )
        if new := self.new_mtp_layers():
            raise ConfigError(
                f"{self.name} has no weights for the multi-token-prediction layer {new[0]}, and LoRA cannot train a "
                "new one. Train it with --tuner_type full first, or lower --mtp_num_layers."
            )

    def with_adapter(self, adapter: Adapter | None, *, gate_up_apart: bool = False) -> "ModelSource":
        if not self.architecture.vision and self.adapts_tower(adapter):
            return self.with_vision(None).with_adapter(adapter, gate_up_apart=gate_up_apart)
        if adapter and adapter.target_parameters and not adapter.stacked_in and self.architecture.experts:
            adapter = with_stacks(adapter, self.skeleton, train_apart=gate_up_apart)
        source = dataclasses.replace(self, adapter=adapter)
        if adapter is None:
            return source
        self._check_mtp_under(adapter)
        check_adapter(adapter, self.architecture)
        # As in PEFT, training one end of a tied model leaves the other end as it was.
        ends, targets = end_names(self.architecture), source.lora_targets
        parted = targets.trained & {*ends} or ends[1].removesuffix(".weight") in targets.adapted
        return source.changed(tied=False) if parted else source

    def with_freezing(self, freezing: Freezing) -> "ModelSource":
        if not freezing.applies_to(self.architecture):
            return dataclasses.replace(self, frozen=frozenset())
        wrapped = self.skeleton.wrapped if self.is_wrapper else None
        return dataclasses.replace(self, frozen=freezing.frozen_tensors(self.architecture, wrapped))

    @functools.cached_property
    def lora_targets(self) -> LoraTargets:
        return LoraTargets.of(self.adapter, self.architecture) if self.adapter else LoraTargets()

    def trains(self, tensor: str) -> bool:
        """Whether training changes a tensor of the base model."""
        return tensor in self.lora_targets.trained if self.adapter else tensor not in self.frozen

    @functools.cached_property
    def first_trained(self) -> str | None:
        """The Megatron name of the first parameter that is trained or adapted."""
        for each in (each for each in self.architecture.weights() if not each.buffer):
            for name in each.shapes_of(0):
                if self.trains(name) or name.removesuffix(".weight") in self.lora_targets.adapted:
                    return each.path
        return None

    @functools.cached_property
    def frozen_layers(self) -> int | None:
        """How many layers come before anything that is trained. None if such a tensor comes before the layers."""
        count = None
        for each in self.architecture.weights():
            layer = re.match(r"decoder\.layers\.(\d+)\.", each.path)
            if each.path == self.first_trained:
                return int(layer[1]) if layer else count
            count = int(layer[1]) + 1 if layer else count
        return count

    @functools.cached_property
    def backward_passes(self) -> float:
        """What backward costs in forward passes. An adapter's own arithmetic is too little to count."""
        return 1 if self.adapter else backward_passes(self.architecture, self.frozen)

    def stored_name(self, tensor: str) -> str:
        """A tied model's files may hold its one matrix under either end's name."""
        configs = self.architecture.hf_config, *([self.config] if self.architecture.hosting else [])
        if tensor in self.files.shapes or not any(getattr(each, "tie_word_embeddings", False) for each in configs):
            return tensor
        embedding, head = self.ends
        return {embedding: head, head: embedding}.get(tensor, tensor)

    @functools.cached_property
    def ends(self) -> tuple[str, str]:
        return end_names(self.architecture)

    def peft_config(self) -> dict[str, Any]:
        assert self.adapter is not None
        skeleton = self.skeleton if self.is_wrapper or self._stacks_experts or self.architecture.hosting else None
        return peft_config(
            self.adapter,
            self.architecture,
            self.lasting_name,
            self.lora_targets,
            skeleton,
            stacked=self._stacks_experts,
        )

    def adapter_conversions(self) -> Callable[[str], Conversion]:
        """How PEFT's file holds each tensor of the adapter, for the class that the config names."""
        assert self.adapter is not None
        targets, held = self.lora_targets, stacked_in(self.skeleton) if self._stacks_experts else {}
        ranks = {live: targets.stored_rank(module, live) for module, live in held.items() if module in targets.adapted}
        stacks = factor_stacks(self.skeleton, ranks, "shared" if targets.shares_a else "halves") if ranks else ()
        stacked: dict[str, Conversion] = {name: stack for stack in stacks for name in stack.names}
        wrapped = self.skeleton.wrapped if self.is_wrapper else str
        return lambda name: stacked.get(name) or Renamed(name, PEFT_PREFIX + wrapped(name.removeprefix(PEFT_PREFIX)))

    @functools.cached_property
    def _stacks_experts(self) -> bool:
        """Whether PEFT reaches experts and routers only as `target_parameters`."""
        if self.adapter is None or self.architecture.experts is None:
            return False
        # Its conversion of single experts knows one rank and one alpha.
        plain, specs = FactorSpec(self.adapter.rank, self.adapter.scale), self.lora_targets.factors
        bare = (each.name for each in modules(self.architecture) if each.kind in ("expert", "router"))
        patterned = any(specs.get(name, plain) != plain for name in bare)
        return patterned or bool(self.adapter.stacked_in) or not peft_converts_experts(self.config)

    def check_flags(self, config: TrainConfig) -> None:
        """Refuse the flags that cannot apply to this model."""
        for flag in ("moe_aux_loss_coeff", "moe_z_loss_coeff"):
            if getattr(config, flag) and self.architecture.experts is None:
                raise ConfigError(f"--{flag} needs a --model with experts, and {self.name} has none. Remove it.")
        # For rows with images no other model would do, and `--reward_model` reads the result.
        text_of_wrapper = self.is_wrapper and not self.architecture.vision
        if self.architecture.head == "scalar" and text_of_wrapper and not classifier_name(self.config):
            raise ConfigError(
                f"{self.name} cannot become a reward model or a classifier, since transformers has no sequence "
                f"classifier of model_type {self.config.model_type!r} to load it in. Use a text-only model."
            )
        dtype = config.torch_dtype or self.architecture.dtype
        if config.main_grads_dtype == "bf16" and dtype != "bfloat16":
            raise ConfigError(f"--main_grads_dtype bf16 needs --torch_dtype bfloat16, not {dtype}. Use fp32.")
        if self.adapter and config.lora_dtype not in (None, "float32", dtype):
            # Master weights and fp16's loss scaling follow the model's dtype.
            raise ConfigError(
                f"--lora_dtype {config.lora_dtype} cannot work with weights in {dtype} (--torch_dtype). "
                "Use float32 or the dtype of the weights."
            )

    def fingerprint(self) -> str:
        """A digest of every weight and of the options that give them meaning, wherever the files lie."""
        parts = [*self.files.digests, hashlib.sha256(self.description.files["config.json"]).digest()]
        if self.adapter and self.adapter.folder:
            settings = self.adapter.description.files["adapter_config.json"]
            parts += [*self.adapter.files.digests, hashlib.sha256(settings).digest()]
        shape = f"{self.architecture.vocab_size} {self.architecture.num_layers}".encode()
        return hashlib.sha256(shape + b"".join(parts)).hexdigest()

    def tensor_files(self) -> list[TensorFiles]:
        return [self.files, *([self.adapter.files] if self.adapter and self.adapter.folder else [])]

    def check_tensors(self) -> None:
        wanted = {self.stored_name(name): shape for name, shape in tensor_shapes(self.architecture).items()}
        # Some reward models hold the head of the model that they came from.
        unused = {name for name in self.files.shapes if name.endswith((*STALE, HEAD))} - wanted.keys()
        stored = {name: shape for name, shape in self.files.shapes.items() if name not in unused}
        check_tensors(self.folder, stored, wanted, MISMATCH)
