"""Everything needed to load one model, found and checked before any weight is read."""

import dataclasses
import functools
import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from swift_megatron.config import TrainConfig
from swift_megatron.errors import ConfigError
from swift_megatron.models.families import read_spec
from swift_megatron.models.files.description import Description
from swift_megatron.models.files.locate import find_model, lasting_name
from swift_megatron.models.files.shard_files import open_tensors
from swift_megatron.models.files.tensor_files import TensorFiles
from swift_megatron.models.lora.adapter import Adapter
from swift_megatron.models.lora.peft_format import peft_config
from swift_megatron.models.lora.targets import LoraTargets, check_adapter
from swift_megatron.models.spec import EMBEDDING, HEAD, ModelSpec
from swift_megatron.models.weights.mapping import check_tensors


@dataclass(frozen=True)
class ModelSource:
    """A model's files, and the architecture to build, which may differ from theirs in head, tying and vocabulary.

    Attributes:
        lasting_name: Finds the same files from any directory.
    """

    name: str
    files: TensorFiles
    architecture: ModelSpec
    adapter: Adapter | None = None
    description: Description = Description()
    lasting_name: str = ""

    @classmethod
    def find(cls, name: str, flag: str, *, trust_remote_code: bool = False) -> "ModelSource":
        # The config comes first, so that an unsupported model is refused before its weights download.
        architecture = read_spec(find_model(name, flag, weights=False), flag, trust_remote_code=trust_remote_code)
        files = open_tensors(find_model(name, flag))
        source = cls(name, files, architecture, None, Description.read(files.folder), lasting_name(name, files.folder))
        source.check_tensors()
        both_stored = {EMBEDDING, HEAD} <= files.shapes.keys()
        if architecture.tied and both_stored and not files.read(EMBEDDING).equal(files.read(HEAD)):
            return source.changed(tied=False)
        return source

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

    def with_scalar_head(self) -> "ModelSource":
        return self.changed(head="scalar", tied=False)

    def with_adapter(self, adapter: Adapter | None) -> "ModelSource":
        source = dataclasses.replace(self, adapter=adapter)
        if adapter is None:
            return source
        check_adapter(adapter, self.architecture)
        # As in PEFT, training one end of a tied model leaves the other end as it was.
        parted = source.lora_targets.trained & {EMBEDDING, HEAD} or "lm_head" in source.lora_targets.adapted
        return source.changed(tied=False) if parted else source

    @functools.cached_property
    def lora_targets(self) -> LoraTargets:
        return (
            LoraTargets.of(self.adapter, self.architecture) if self.adapter else LoraTargets(frozenset(), frozenset())
        )

    def trains(self, tensor: str) -> bool:
        """Whether training changes a tensor of the base model."""
        return self.adapter is None or tensor in self.lora_targets.trained

    def stored_name(self, tensor: str) -> str:
        """A tied model's files may hold its one matrix under either end's name."""
        if tensor in self.files.shapes or not self.architecture.hf_config.tie_word_embeddings:
            return tensor
        return {EMBEDDING: HEAD, HEAD: EMBEDDING}.get(tensor, tensor)

    def peft_config(self) -> dict[str, Any]:
        assert self.adapter is not None
        lora_targets = self.lora_targets
        return peft_config(
            self.adapter, self.architecture, self.lasting_name, lora_targets.adapted, lora_targets.trained
        )

    def check_flags(self, config: TrainConfig) -> None:
        """Refuse the flags that cannot apply to this model."""
        for flag in ("moe_aux_loss_coeff", "moe_z_loss_coeff"):
            if getattr(config, flag) and self.architecture.experts is None:
                raise ConfigError(f"--{flag} needs a --model with experts, and {self.name} has none. Remove it.")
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
        listed = (each.shapes_of(expert) for each in self.architecture.weights() for expert in range(each.experts or 1))
        wanted = {self.stored_name(name): shape for shapes in listed for name, shape in shapes.items()}
        # Old checkpoints hold rotary buffers, and some reward models the head of the model that they came from.
        unused = [name for name in self.files.shapes if name.endswith(("rotary_emb.inv_freq", HEAD))]
        stored = {name: shape for name, shape in self.files.shapes.items() if name in wanted or name not in unused}
        check_tensors(self.folder, stored, wanted, "Check that the weights and their config belong together.")
