"""A `ModelSource` as a transformers model in fp32, which reads each sequence alone: no packing, sharing or Megatron."""

import re
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from swift_megatron.config import TrainConfig
from swift_megatron.engine.batching.micro_batch import MicroBatch
from swift_megatron.models.lora.adapter import MAGNITUDE, PEFT_PREFIX, factor_name, magnitude_name
from swift_megatron.models.lora.peft_names import stored_names
from swift_megatron.models.source import ModelSource
from swift_megatron.models.spec import ModelSpec
from swift_megatron.ops.divergence import Divergence, DivergenceLoss, TeacherHead, TeacherTopK
from swift_megatron.ops.logprobs import EntropyUse
from swift_megatron.types import locate_images
from swift_megatron.verify.plain_network import Network, Place


@dataclass(frozen=True)
class PlainForward:
    """What a trainer's loss asks of `Forward`. `hidden` is the head's output for the scored tokens, [n, outputs]."""

    batch: MicroBatch
    hidden: Tensor
    targets: Tensor

    def logprobs(self, temperature: float = 1.0) -> Tensor:
        return self.logprobs_and_entropy(temperature, "none")[0]

    def logprobs_and_entropy(self, temperature: float, entropy: EntropyUse) -> tuple[Tensor, Tensor | None]:
        everything = (self.hidden / temperature).log_softmax(-1)
        logprobs = everything.gather(1, self.targets[:, None])[:, 0]
        if entropy == "none":
            return logprobs, None
        entropies = -(everything.exp() * everything).sum(-1)
        return logprobs, entropies if entropy == "loss" else entropies.detach()

    def weighted_logprob(self, grad: Tensor) -> Tensor:
        return (self.logprobs() * self.batch.weights).sum(dtype=torch.float64)

    def divergence(
        self, teacher: TeacherHead | TeacherTopK, settings: Divergence, grad: Tensor, weights: Tensor | None = None
    ) -> DivergenceLoss:
        if isinstance(teacher, TeacherHead):
            shared = teacher.hidden[:, : self.hidden.shape[1]]
            logits, ids = shared.topk(min(settings.top_k or shared.shape[1], shared.shape[1]))
            teacher = TeacherTopK(ids, logits)
        present = (teacher.logprobs > -torch.inf) & (teacher.ids < self.hidden.shape[1])
        log_q, log_p = (
            (logits.double() / settings.temperature).masked_fill(~present, -1e30).log_softmax(-1)
            for logits in (self.hidden.gather(1, teacher.ids * present), teacher.logprobs)
        )
        beta = settings.beta
        if beta in (0, 1):
            divergences = _kl(log_q, log_p) if beta else _kl(log_p, log_q)
        else:
            log_m = torch.logaddexp(log_p + np.log(beta), log_q + np.log(1 - beta))
            divergences = beta * _kl(log_p, log_m) + (1 - beta) * _kl(log_q, log_m)
        cross_entropies = -self.logprobs()
        losses = (divergences + settings.sft_alpha * cross_entropies) * (
            self.batch.weights if weights is None else weights
        )
        return DivergenceLoss(
            losses.sum(), divergences.detach().float(), cross_entropies.detach() if settings.sft_alpha else None
        )

    def as_teacher(self, student_batch: MicroBatch) -> TeacherHead:
        """The logits stand for the head's inputs, so no weight is needed."""
        return TeacherHead(self.hidden, self.hidden.new_empty(0), self.hidden.shape[1])

    def aligned_head(self, teacher: TeacherHead, student: ModelSpec) -> Tensor:
        return teacher.weight

    def values(self) -> Tensor:
        return self.hidden[:, 0]

    def label_logits(self) -> Tensor:
        return self.hidden.double()


class PlainModel(nn.Module):
    """Stands in for a model's only pipeline chunk. LoRA is the sum W + scale * B A, as its paper writes it."""

    vp_stage, post_process, decoder = None, True, SimpleNamespace(input_tensor=None)

    def __init__(self, source: ModelSource, config: TrainConfig, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__()
        self.source, self.architecture, self.config, self.device = source, source.architecture, config, device
        self.network = Network(source, dtype).float().to(device).requires_grad_(False)
        self.eval()
        self.places = self.network.places(source)
        self.factors: dict[str, Tensor] = {}
        self.router_losses: list[Tensor] = []
        self._routed = False
        routers = (each.shapes for each in self.architecture.weights() if each.kind == "router")
        for name in (name for shapes in routers for name, shape in shapes.items() if len(shape) == 2):
            router = self.network.get_submodule(self.places[name].path.removesuffix(".weight"))
            router.register_forward_pre_hook(self._add_router_loss)
        self.stored = set(source.files.shapes)
        if source.adapter and source.adapter.folder:
            for name, saved in stored_names(source.adapter, self.architecture).items():
                if _adapted_tensor(name) in self.places:
                    self.assign(name, source.adapter.files.read(saved))
                    self.stored.add(name)

    def set_input_tensor(self, tensor: None) -> None:
        """A first stage has no input."""

    def leaf(self, name: str) -> tuple[Tensor, Place]:
        """The tensor that autograd knows, and the place of `name` in it."""
        if name in self.factors:
            return self.factors[name], Place(name)
        return self.network.get_parameter(self.places[name].path), self.places[name]

    @torch.no_grad()
    def assign(self, name: str, value: Tensor) -> None:
        if ".lora_" in name and name not in self.factors:
            self.factors[name] = torch.empty(value.shape, device=self.device)
        leaf, place = self.leaf(name)
        place.of(leaf).copy_(value)

    def forward(self, batch: MicroBatch) -> PlainForward:
        adapted, outputs, targets = self._adapted_weights(), [], []
        self._routed = batch.routing is not None and torch.is_grad_enabled()
        # The last token is only a target, but it counts where the rope depends on a sequence's length.
        end = None if self.architecture.length_limit and self.architecture.head == "vocabulary" else -1
        for sample in batch.samples:
            for completion in sample.completions:
                for sequence, own in completion.sequences(sample.prompt):
                    weights = completion.weights[own]
                    scored = len(sequence) - len(weights) + np.flatnonzero(weights)
                    images = [image for image, _ in locate_images(sequence, sample.images)]
                    inputs = batch.tensor(sequence[:end], torch.int64), batch.tensor(scored - 1, torch.int64), images
                    outputs.append(torch.func.functional_call(self.network, adapted, inputs, tie_weights=False))
                    targets.append(batch.tensor(sequence[scored], torch.int64))
        return PlainForward(batch, torch.cat(outputs), torch.cat(targets))

    def _adapted_weights(self) -> dict[str, Tensor]:
        adapted: dict[str, Tensor] = {}
        for module, spec in self.source.lora_targets.factors.items():
            weight, place = self.leaf(f"{module}.weight")
            if place.path not in adapted:
                adapted[place.path] = weight.clone()
            a, b = self.factors[factor_name(spec.a_of or module, "A")], self.factors[factor_name(module, "B")]
            merged = place.of(weight) + spec.scale * b @ a
            if (magnitude := self.factors.get(magnitude_name(module))) is not None:
                merged = merged * (magnitude / merged.detach().norm(dim=1))[:, None]
            place.of(adapted[place.path]).copy_(merged)
        return adapted

    def _add_router_loss(self, router: Any, inputs: tuple[Tensor, ...]) -> None:
        """One layer's balance and z losses, summed over the tokens of one sequence."""
        if not (self._routed and (experts := self.architecture.experts)):
            return
        logits = nn.functional.linear(inputs[0].flatten(0, -2), router.weight, getattr(router, "bias", None))
        chosen = logits.topk(experts.top_k).indices
        shares = chosen.flatten().bincount(minlength=logits.shape[1]) / chosen.numel()
        scores = nn.functional.normalize(logits.sigmoid(), p=1, dim=-1) if experts.sigmoid else logits.softmax(-1)
        balance = logits.shape[1] * (scores * shares).sum()
        z = logits.logsumexp(-1).square().sum()
        self.router_losses.append(self.config.moe_aux_loss_coeff * balance + self.config.moe_z_loss_coeff * z)


def _kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    return (log_p.exp() * (log_p - log_q)).sum(-1)


def _adapted_tensor(name: str) -> str:
    """The tensor that a LoRA factor adds to. Any other name stands for itself."""
    return re.sub(rf"\.(lora_[AB]\.weight|{MAGNITUDE})$", ".weight", name.removeprefix(PEFT_PREFIX))
