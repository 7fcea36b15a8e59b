"""Runs some of a transformers model's layers on a pack, through the model's own forward pass.

The layers of other stages hold no weights and do nothing. The pass is broken off where the next stage's first layer, or
the head, would start.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from swift_megatron.models.blocks.base import WeightMap
from swift_megatron.models.gpt import OutputLayer
from swift_megatron.models.hosted.meta_model import MetaModel, own_tensors
from swift_megatron.models.hosted.mixing import Running, Tokens, keep_apart
from swift_megatron.models.hosted.spec import HostedSpec
from swift_megatron.ops.attention import AttentionContext, PackedAttention
from swift_megatron.utils.transfer import to_device

# A stage that is neither the first nor the last, and so holds no weight at all.
NO_LAYERS = range(-1, -1)


class _Reached(Exception):
    """Carries the hidden states out of the model's forward pass."""


def hidden_argument(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    hidden: Tensor = args[0] if args else kwargs["hidden_states"]
    return hidden


def _break_off(*args: Any, **kwargs: Any) -> NoReturn:
    raise _Reached(hidden_argument(args, kwargs))


class _Decoder(nn.Module):
    def __init__(self, layers: list[nn.Module]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)
        self.input_tensor: Tensor | None = None


class Stage(nn.Module):
    """Its modules have the paths of Megatron's GPT model, and its weights are allocated but not filled.

    Attributes:
        tensor_names: The Hugging Face name of each tensor here but the head's weight -> its module and attribute.
    """

    def __init__(self, spec: HostedSpec, own: range, dtype: torch.dtype, device: torch.device, tp: int = 1) -> None:
        super().__init__()
        self.architecture, self.own, self.dtype, self.device = spec, own, dtype, device
        self.pre_process, self.post_process = own.start == 0, own.stop == spec.num_layers
        self.meta = meta = MetaModel(spec.model_config, dtype, eager=spec.hosting.eager)
        self.running = Running()
        self._received: Tensor | None = None
        _fill_derived_buffers(meta.model, device)
        self.tensor_names: dict[str, tuple[Any, str]] = {}
        self._early = {name for each in spec.first_weights() for name in each.shapes}
        self._allocate(tp)
        if self.pre_process:
            self.embedding = nn.ModuleDict({"word_embeddings": meta.embedding})
        self.decoder = _Decoder([meta.layers[index] for index in own])
        self.hf_model = meta.model
        for index, layer in enumerate(meta.layers):
            vars(layer).update(forward=self._layer_forward(index, layer.forward), layer_number=index + 1)
        vars(meta.head)["forward"] = _break_off
        if spec.hosting.mode != "rows":
            keep_apart(meta.model, self.decoder.layers, self.running)

    def forward(self, tokens: Tensor, attention: AttentionContext, routing: None = None) -> Tensor:
        """[t, 1, hidden] states for [t] ids."""
        self.bind_aliases()
        spec = self.architecture
        if spec.hosting.table_length and isinstance(attention, PackedAttention):
            # No flag bounds what a reward model reads through its own tokenizer.
            spec.check_length(attention.layout.longest_sequence, "A model was given", shared=False)
        mode, context = spec.hosting.mode, Tokens(attention)
        received = None if self.pre_process else self.decoder.input_tensor
        if mode == "shared":
            return self._run(tokens, received, context, position_ids=attention.positions[None])
        unshared = context.unshared
        tokens, received = unshared.spread(tokens, 0), None if received is None else unshared.spread(received, 0)
        if mode == "packs":
            plain, longest = unshared.attention(), max(unshared.lengths)
            bounds = to_device([0, *accumulate(unshared.lengths)], self.device, torch.int32)
            limits = {f"cu_seq_lens_{side}": bounds for side in "qk"} | {f"max_length_{side}": longest for side in "qk"}
            hidden = self._run(tokens, received, Tokens(plain), position_ids=plain.positions[None], **limits)
        else:
            states = [None] * len(unshared.lengths) if received is None else received.split(unshared.lengths)
            rows = zip(tokens.split(unshared.lengths), states, strict=True)
            hidden = torch.cat([self._run_row(ids, state) for ids, state in rows])
        return unshared.collect(hidden, 0)

    def set_input_tensor(self, received: Tensor | list[Tensor | None] | None) -> None:
        self.decoder.input_tensor = received[0] if isinstance(received, list) else received

    def shared_embedding_or_output_weight(self) -> Tensor | None:
        weight: Any = self.meta.embedding.weight if self.pre_process else self.output_layer.weight
        return weight

    def head_operands(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """[n, k] inputs and this rank's [rows, k] weight, whose matmul is its shard of the head's output."""
        hidden, weight = self.output_layer(hidden, self.shared_embedding_or_output_weight())
        if self.architecture.head == "scalar":
            return hidden, weight
        if (bias := self.head_bias(len(weight))) is not None:
            # A bias is one more column, which meets a 1. Seven of zeros keep the rows aligned for CUDA's kernels.
            column = nn.functional.pad(bias[:, None], (0, 7))
            hidden, weight = nn.functional.pad(hidden, (0, 8), value=1.0), torch.cat([weight, column], dim=1)
        scale = self.architecture.hosting.logit_scale
        return (hidden if scale == 1 else hidden * scale), weight

    def head_bias(self, rows: int) -> Tensor | None:
        return self.meta.head.bias

    def run_layer(self, index: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.running.layer = index
        return forward(*args, **kwargs)

    def _run_row(self, tokens: Tensor, received: Tensor | None) -> Tensor:
        spec, length = self.architecture, len(tokens)
        if not spec.hosting.rope_length or length < spec.hosting.rope_length:
            return self._run(tokens, received, None)
        if spec.head == "vocabulary":
            # A pack leaves out a sequence's last token, which counts for the rope. Any token can stand in for it.
            tokens = torch.cat([tokens, tokens[-1:]])
            received = None if received is None else torch.cat([received, received[-1:]])
        with _forgetting_ropes(self.hf_model):
            return self._run(tokens, received, None)[:length]

    def _run(self, tokens: Tensor, received: Tensor | None, context: Tokens | None, **inputs: Any) -> Tensor:
        self.running.tokens, self._received = context, received
        try:
            self.hf_model(input_ids=tokens[None], use_cache=False, **inputs)
        except _Reached as reached:
            return reached.args[0].reshape(len(tokens), -1).to(self.dtype).unsqueeze(1).clone()
        finally:
            self._received = None
        raise TypeError("the model never calls its head")

    def _layer_forward(self, index: int, forward: Callable[..., Any]) -> Callable[..., Any]:
        def skip(*args: Any, **kwargs: Any) -> Any:
            hidden, outputs = hidden_argument(args, kwargs), self.architecture.hosting.layer_outputs
            return (hidden, *[None] * (outputs - 1)) if outputs else hidden

        def enter(*args: Any, **kwargs: Any) -> Any:
            assert self._received is not None
            hidden = self._received.reshape(hidden_argument(args, kwargs).shape)
            args, kwargs = ((hidden, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": hidden})
            return self.run_layer(index, forward, *args, **kwargs)

        if index not in self.own:
            return _break_off if index == self.own.stop and not self.post_process else skip
        return enter if 0 < index == self.own.start else functools.partial(self.run_layer, index, forward)

    def _holds(self, name: str) -> bool:
        if (layer := self.meta.layer_of(name)) is not None:
            return layer in self.own
        return self.pre_process if name in self._early else self.post_process

    def _allocate(self, tp: int) -> None:
        meta, spec = self.meta, self.architecture
        *body, head = spec.weights()
        maps = {name: each for each in body for name in each.shapes}
        exact = getattr(meta.model, "_keep_in_fp32_modules_strict", None) or ()
        for name in (*meta.aliases, *meta.tensors):
            delattr(*meta.owner(name))
        for name, tensor in meta.tensors.items():
            module, attribute = meta.owner(name)
            if name not in maps or not self._holds(name):
                self._stand_in(name, module, attribute)
                continue
            self.tensor_names[name] = module, attribute
            if not maps[name].buffer:
                module.register_parameter(attribute, nn.Parameter(_empty(maps[name], tp, self.dtype)))
                continue
            in_fp32 = tensor.is_floating_point() and any(part in name for part in exact)
            dtype = torch.float32 if in_fp32 else tensor.dtype
            module.register_buffer(attribute, _empty(maps[name], tp, dtype, self.device))
        del meta.head.weight
        vars(meta.head)["weight"] = torch.zeros((), dtype=self.dtype, device=self.device).expand(*_shape(head))
        if self.post_process:
            reuses_embedding = spec.tied and self.pre_process
            self.output_layer = OutputLayer(None if reuses_embedding else nn.Parameter(_empty(head, tp, self.dtype)))

    def _stand_in(self, name: str, module: Any, attribute: str) -> None:
        """Zeros that take no memory, since the code before the first layer runs on every stage."""
        tensor = self.meta.tensors[name]
        zero = torch.zeros((), dtype=tensor.dtype, device=self.device)
        vars(module)[attribute] = zero.expand(tensor.shape)
        if isinstance(module, nn.Embedding) and module is self.meta.embedding:
            vars(module)["forward"] = lambda ids: zero.new_zeros(*ids.shape, tensor.shape[1])

    def bind_aliases(self) -> None:
        """At each pass, because another model's frozen weight may have replaced the original."""
        for alias, name in self.meta.aliases.items():
            module, attribute = self.meta.owner(alias)
            vars(module)[attribute] = getattr(*self.meta.owner(name))


@contextlib.contextmanager
def _forgetting_ropes(model: nn.Module) -> Iterator[None]:
    """A dynamic rope would otherwise keep the frequencies of the longest row for the shorter ones that follow."""
    ropes = [vars(each) for each in model.modules() if hasattr(each, "max_seq_len_cached")]
    saved = [state | {"_buffers": dict(state["_buffers"])} for state in ropes]
    try:
        yield
    finally:
        for state, before in zip(ropes, saved, strict=True):
            state.clear()
            state.update(before)


def _shape(mapped: WeightMap) -> tuple[int, ...]:
    return next(iter(mapped.shapes.values()))


def _empty(mapped: WeightMap, tp: int, dtype: torch.dtype, device: torch.device | None = None) -> Tensor:
    axis = {"whole": None, "columns": 1}.get(mapped.split, 0)
    shape = [-(-size // tp) if at == axis else size for at, size in enumerate(_shape(mapped))]
    return torch.empty(shape, dtype=dtype, device=device or "cpu")


def _derived_buffers(model: nn.Module) -> Iterator[tuple[nn.Module, str, Tensor]]:
    for module in model.modules():
        stored = dict(own_tensors(module))
        for attribute, buffer in list(module._buffers.items()):
            if buffer is not None and not (attribute in stored and buffer.numel()):
                yield module, attribute, buffer


def _fill_derived_buffers(model: Any, device: torch.device) -> None:
    """Those that no checkpoint stores, such as rotary frequencies. transformers computes them as it does on loading."""
    for module, attribute, buffer in _derived_buffers(model):
        module._buffers[attribute] = torch.zeros_like(buffer, device="cpu")
    with torch.random.fork_rng(devices=[]):
        model.initialize_weights()
    for module, attribute, buffer in _derived_buffers(model):
        module._buffers[attribute] = buffer.to(device)
