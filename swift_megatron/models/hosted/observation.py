"""Watches plain transformers run a shrunken copy, to learn what each of the model's parts does."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from swift_megatron.models.hosted.meta_model import CannotHost, MetaModel, pattern
from swift_megatron.models.hosted.spec import Hosting

# The first is far below any soft cap, and the last far above.
_PROBE_LOGITS = (2.0**-14, -3.0, 11.0, 2.0**24)
_POSITION_KEYS = ("max_seq_len", "max_target_positions", "max_position_embeddings")
# RoBERTa's positions start behind its padding id.
_MOST_RESERVED, _LONGEST_PROBE = 3, 1024


def observe(plain: Any, meta: MetaModel, ids: Tensor) -> Hosting:
    """What one forward and backward pass over the [t] `ids` shows."""
    seen: dict[str, Any] = {}
    linears: set[str] = set()
    head, layer = (plain.get_submodule(name) for name in (meta.head_name, f"{meta.layers_name}.0"))

    def note_layer(_: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        seen.setdefault("entry", args[0] if args else kwargs.get("hidden_states"))
        seen["outputs"] = 0 if isinstance(output, Tensor) else len(output)

    versions = [each._version for each in plain.parameters()]
    with contextlib.ExitStack() as hooks:
        hooks.enter_context(layer.register_forward_hook(note_layer, with_kwargs=True))
        hooks.enter_context(head.register_forward_pre_hook(lambda _, args: seen.update(last=args[0])))
        for name, module in plain.named_modules():
            if isinstance(module, nn.Linear) and not _is_read_by_kernels(plain, name):
                hooks.enter_context(module.register_forward_hook(_noting_linear(linears, pattern(name))))
        logits = plain(input_ids=ids[None], use_cache=False).logits
    if versions != [each._version for each in plain.parameters()]:
        raise CannotHost("it changes its own weights as it runs")
    if "last" not in seen:
        raise CannotHost("it computes its logits without calling its head")
    if pattern(meta.head_name) not in linears:
        raise CannotHost("its head is more than a linear layer")
    with torch.no_grad():
        start = plain(input_ids=ids[None, : len(ids) // 2], use_cache=False).logits
    if not torch.allclose(start, logits[:, : len(ids) // 2], atol=1e-3):
        raise CannotHost("a token's prediction changes with the tokens after it, so it is not causal")
    used = _reached(plain, logits)
    entry = seen.get("entry")
    scale, softcap = logit_function(plain, head, ids[:2])
    return Hosting(
        logit_scale=scale,
        logit_softcap=softcap,
        layer_outputs=seen.get("outputs", 0),
        before_layers=_reached(plain, entry) if isinstance(entry, Tensor) and entry.requires_grad else frozenset(),
        unused=frozenset(pattern(name) for name, _ in plain.named_parameters(remove_duplicate=False)) - used,
        linears=frozenset(linears),
        scores=_has_classifier(plain, meta, ids, seen["last"]),
    )


@torch.no_grad()
def logit_function(model: Any, head: nn.Linear, ids: Tensor) -> tuple[float, float | None]:
    """The factor and the soft cap that the model puts on its head's output."""
    given = torch.tensor(_PROBE_LOGITS, device=ids.device)
    width = head.out_features
    row = given.repeat(width)[:width]
    with _replaced_forward(head, lambda hidden: row.repeat(*hidden.shape[:-1], 1)):
        result = model(input_ids=ids[None], use_cache=False).logits[0, -1].float()
    scale = float(result[0] / row[0])
    softcap = float(result[3]) if float(result[3]) < 0.5 * scale * _PROBE_LOGITS[3] else None
    fitted = row * scale if softcap is None else torch.tanh(row * scale / softcap) * softcap
    if result.shape != fitted.shape or not torch.allclose(result, fitted, rtol=1e-5, atol=0):
        raise CannotHost("it changes its head's output by more than a factor and a soft cap")
    return scale, softcap


@torch.no_grad()
def table_length(plain: Any, small: Any, config: Any, token: Tensor) -> int | None:
    """The longest sequence of the model with `config`, if its `small` copy fails beyond the positions that it names."""
    key = next((key for key in _POSITION_KEYS if 0 < (getattr(small, key, None) or 0) <= _LONGEST_PROBE), None)
    if key is None:
        return None
    for spare in range(1, -_MOST_RESERVED - 1, -1):
        with contextlib.suppress(IndexError, RuntimeError, ValueError):
            plain(input_ids=token.repeat(1, getattr(small, key) + spare), use_cache=False)
            return None if spare > 0 else int(getattr(config, key)) + spare
    return None


@contextlib.contextmanager
def _replaced_forward(module: nn.Module, forward: Callable[..., Tensor]) -> Any:
    original = vars(module).get("forward")
    vars(module)["forward"] = forward
    try:
        yield
    finally:
        vars(module).pop("forward")
        if original:
            vars(module)["forward"] = original


def _noting_linear(linears: set[str], name: str) -> Callable[..., None]:
    def note(module: nn.Linear, args: Any, output: Any) -> None:
        if len(args) == 1 and isinstance(output, Tensor) and args[0].shape[-1] == module.in_features:
            plain = nn.functional.linear(args[0], module.weight, module.bias)
            if plain.shape == output.shape and torch.allclose(plain, output, atol=1e-5):
                linears.add(name)

    return note


def _is_read_by_kernels(model: nn.Module, name: str) -> bool:
    """Mamba's CUDA kernels take these weights without calling their modules, and so would miss an adapter."""
    parent, _, leaf = name.rpartition(".")
    owner = model.get_submodule(parent)
    return leaf in ("out_proj", "x_proj", "dt_proj") and hasattr(owner, "D") and hasattr(owner, "conv1d")


def _reached(model: nn.Module, output: Tensor) -> frozenset[str]:
    named = [(name, each) for name, each in model.named_parameters(remove_duplicate=False) if each.requires_grad]
    grads = torch.autograd.grad(output.sum(), [each for _, each in named], retain_graph=True, allow_unused=True)
    return frozenset(pattern(name) for (name, _), grad in zip(named, grads, strict=True) if grad is not None)


@torch.no_grad()
def _has_classifier(plain: Any, meta: MetaModel, ids: Tensor, last: Tensor) -> bool:
    from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING as CLASSIFIERS

    if type(plain.config) not in CLASSIFIERS or last.shape[-1] != getattr(meta.text_config, "hidden_size", None):
        return False
    with torch.device("meta"):
        classifier = CLASSIFIERS[type(plain.config)](meta.model.config)
    same_names = set(classifier.state_dict()) == {*meta.tensors, "score.weight"}
    return same_names and torch.allclose(plain.base_model(input_ids=ids[None], use_cache=False)[0], last)
