"""Decides how a model may be hosted, by comparing each way with plain transformers on a shrunken copy."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from swift_megatron.models.hosted.meta_model import CannotHost, MetaModel, pattern, replace_conv1d
from swift_megatron.models.hosted.mixing import find_mixers
from swift_megatron.models.hosted.observation import observe
from swift_megatron.models.hosted.spec import Hosting, Mode
from swift_megatron.models.hosted.stage import Stage
from swift_megatron.models.hosted.tensor_maps import expected_keys, hosted_spec
from swift_megatron.models.shrunken import SPECIAL_IDS, random_model, shrunken_config
from swift_megatron.ops.attention import PackedAttention
from swift_megatron.ops.logprobs import soft_capped
from swift_megatron.ops.packing import Segment, lay_out, prefixes_of

# Right ways stay within 5e-5 of the log-probs, and wrong ones are off by more than 0.01.
LOGPROB_TOLERANCE, GRADIENT_TOLERANCE = 2e-4, 1e-3
# A short start that two prompts share, completions behind each, and sequences of their own down to one token.
_PACK = (Segment(2), Segment(15, 0), Segment(9, 1), Segment(20, 1), Segment(6, 0), Segment(19), Segment(1))
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class _Result:
    logprobs: Tensor
    gradients: dict[str, Tensor]


class Comparison:
    """Attributes:
    patterns: The shrunken copy's tensors, without their numbers.
    """

    def __init__(self, config: Any) -> None:
        self.config = shrunken_config(config)
        self.config.architectures = None
        self.meta, self.plain = MetaModel(self.config), random_model(self.config)
        replace_conv1d(self.plain)
        self.patterns = frozenset(map(pattern, self.meta.tensors))
        generator, bounds = torch.Generator().manual_seed(0), [0, *accumulate(each.length for each in _PACK)]
        self.tokens = torch.randint(SPECIAL_IDS, 250, (bounds[-1],), generator=generator)
        self.sequences = [
            torch.cat([torch.arange(bounds[each], bounds[each + 1]) for each in (*prefixes_of(_PACK, last), last)])
            for last in range(len(_PACK))
            if last not in {segment.prefix for segment in _PACK}
        ]
        self.targets = torch.randint(SPECIAL_IDS, 250, (sum(map(len, self.sequences)), 1), generator=generator)
        self.observed = observe(self.plain, self.meta, self.tokens[self.sequences[1]])
        self.expected = self._plain_result()
        self._seen: list[tuple[int, ...]] = []

    def decide(self, modes: list[Mode]) -> Hosting:
        """The first of `modes` that gives plain transformers' log-probs and gradients."""
        problem = None
        for hosting in self._candidates(modes):
            if not (problem := self.problem(hosting, [range(len(self.meta.layers))])):
                caches_keys = hosting.mode == "shared" and self._only_attends()
                cuts = not self.problem(hosting, [range(at, at + 1) for at in range(len(self.meta.layers))])
                return dataclasses.replace(hosting, cuts=cuts, caches_keys=caches_keys)
        raise CannotHost(f"even one row at a time, {problem}")

    def problem(self, hosting: Hosting, stages: list[range]) -> str | None:
        try:
            result = self._hosted_result(hosting, stages)
        except Exception as error:  # A model's code can fail in any way on inputs that it does not expect.
            return f"its code fails with {type(error).__name__}: {error}"
        if not (error_size := (result.logprobs - self.expected.logprobs).abs().max()) <= LOGPROB_TOLERANCE:
            return f"its log-probs differ from transformers' by {error_size:.1g}"
        floor = 1e-3 * max(each.norm() for each in self.expected.gradients.values())
        for name, expected in self.expected.gradients.items():
            difference = (result.gradients.get(name, 0) - expected).norm()
            if not difference <= GRADIENT_TOLERANCE * max(expected.norm(), floor):
                return f"the gradient of {name} differs from transformers'"
        return None

    def _candidates(self, modes: list[Mode]) -> Iterator[Hosting]:
        yield from (dataclasses.replace(self.observed, mode=mode) for mode in modes)
        yield dataclasses.replace(self.observed, mode="rows", eager=True)

    def _only_attends(self) -> bool:
        keys, layers = expected_keys(self.meta.text_config), self.meta.layers
        usual = keys and [(index, keys.heads, keys.head_dim, keys.head_dim) for index in range(len(layers))]
        return self._seen == usual and not any(map(find_mixers, layers))

    def _plain_result(self) -> _Result:
        logits = [self.plain(input_ids=self.tokens[None, each], use_cache=False).logits[0] for each in self.sequences]
        logprobs = torch.cat(logits).log_softmax(-1).gather(1, self.targets)
        logprobs.sum().backward()
        named = dict(self.plain.named_parameters(remove_duplicate=False))
        names = [*self.meta.tensors, *([] if self.meta.tied else [f"{self.meta.head_name}.weight"])]
        grads = {name: named[name].grad for name in names if name in named}
        return _Result(logprobs.detach(), {name: grad for name, grad in grads.items() if grad is not None})

    def _hosted_result(self, hosting: Hosting, stages: list[range]) -> _Result:
        spec, values = hosted_spec(self.config, self.meta, hosting), self.plain.state_dict()
        attention, hidden, held = PackedAttention(lay_out(_PACK), _CPU), None, []
        head = f"{self.meta.embedding_name if spec.tied else self.meta.head_name}.weight"
        self._seen = []
        for layers in stages:
            stage = Stage(spec, layers, torch.float32, _CPU).eval()
            own = [(name, getattr(*owner)) for name, owner in stage.tensor_names.items()]
            if stage.post_process and stage.output_layer.weight is not None:
                own.append((head, stage.output_layer.weight))
            for name, tensor in own:
                tensor.data.copy_(values[name])
            held += own
            stage.running.seen = self._seen
            stage.set_input_tensor(hidden)
            hidden = stage(self.tokens, attention)
            if not stage.post_process and hidden.shape[-1] != spec.hidden_size:
                raise CannotHost("its layers pass on more than the hidden size")
        assert hidden is not None
        inputs, weight = stage.head_operands(hidden[torch.cat(self.sequences), 0])
        logprobs = soft_capped(inputs @ weight.t(), spec.logit_softcap).log_softmax(-1).gather(1, self.targets)
        logprobs.sum().backward()
        gradients: dict[str, Tensor] = {}
        for name, tensor in held:
            if tensor.grad is not None:
                gradients[name] = gradients.get(name, 0) + tensor.grad
        return _Result(logprobs.detach(), gradients)
