"""A `ModelSource` as a transformers model in fp32, which reads each sequence alone: no packing, sharing or Megatron."""

import copy
import re
from collections import defaultdict
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from swift_megatron.config import TrainConfig
from swift_megatron.engine.batching.micro_batch import MicroBatch
from swift_megatron.models.lora.adapter import PEFT_PREFIX
from swift_megatron.models.lora.peft_format import stored_names
from swift_megatron.models.source import ModelSource
from swift_megatron.models.spec import ModelSpec
from swift_megatron.ops.logprobs import EntropyUse

# A parameter, and the index of one checkpoint tensor in it: transformers stacks a layer's experts.
Place = tuple[str, Any]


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

    def values(self) -> Tensor:
        return self.hidden[:, 0]


class PlainModel(nn.Module):
    """Stands in for a model's only pipeline chunk. LoRA is the sum W + scale * B A, as the paper writes it."""

    vp_stage, post_process, decoder = None, True, SimpleNamespace(input_tensor=None)

    def __init__(self, source: ModelSource, config: TrainConfig, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__()
        self.source, self.architecture, self.config, self.device = source, source.architecture, config, device
        self.network = _load(source, dtype).float().to(device).requires_grad_(False)
        self.eval()
        self.places = _places(self.network, self.architecture)
        self.factors: dict[str, Tensor] = {}
        self.router_losses: list[Tensor] = []
        self.stored = set(source.files.shapes)
        if source.adapter and source.adapter.folder:
            for name, saved in stored_names(source.adapter, self.architecture).items():
                if _adapted_tensor(name) in self.places:
                    self.assign(name, source.adapter.files.read(saved))
                    self.stored.add(name)

    def set_input_tensor(self, tensor: None) -> None:
        """A first stage has no input."""

    def leaf(self, name: str) -> tuple[Tensor, Any]:
        """The tensor that autograd knows, and the index of `name` in it."""
        if name in self.factors:
            return self.factors[name], ...
        path, index = self.places[name]
        return self.network.get_parameter(path), index

    @torch.no_grad()
    def assign(self, name: str, value: Tensor) -> None:
        if ".lora_" in name and name not in self.factors:
            self.factors[name] = torch.empty(value.shape, device=self.device)
        leaf, index = self.leaf(name)
        leaf[index] = value.to(leaf)

    def forward(self, batch: MicroBatch) -> PlainForward:
        adapted, outputs, targets = self._adapted_weights(), [], []
        routed = batch.routing is not None and torch.is_grad_enabled() and self.architecture.experts is not None
        for sample in batch.samples:
            for completion in sample.completions:
                scored = np.flatnonzero(completion.weights)
                tokens = batch.tensor(np.concatenate([sample.prompt, completion.tokens[:-1]]), torch.int64)
                before_scored = batch.tensor(len(sample.prompt) - 1 + scored, torch.int64)
                options = {"logits_to_keep": before_scored, "use_cache": False, "output_router_logits": routed}
                output = torch.func.functional_call(self.network, adapted, tokens[None], options, tie_weights=False)
                outputs.append(output.logits[0])
                targets.append(batch.tensor(completion.tokens[scored], torch.int64))
                if routed:
                    self.router_losses += map(self._router_loss, output.router_logits)
        return PlainForward(batch, torch.cat(outputs), torch.cat(targets))

    def _adapted_weights(self) -> dict[str, Tensor]:
        updates: dict[str, list[tuple[Any, Tensor]]] = defaultdict(list)
        for name, a in self.factors.items():
            if ".lora_A." in name and self.source.adapter:
                path, index = self.places[_adapted_tensor(name)]
                b = self.factors[name.replace(".lora_A.", ".lora_B.")]
                updates[path].append((index, self.source.adapter.scale * b @ a))
        adapted = {path: self.network.get_parameter(path).clone() for path in updates}
        for path, weight in adapted.items():
            for index, update in updates[path]:
                weight[index] += update
        return adapted

    def _router_loss(self, logits: Tensor) -> Tensor:
        """One layer's balance and z losses, summed over the tokens of one sequence."""
        assert self.architecture.experts is not None
        chosen = logits.topk(self.architecture.experts.top_k).indices
        shares = chosen.flatten().bincount(minlength=logits.shape[1]) / chosen.numel()
        balance = logits.shape[1] * (logits.softmax(-1) * shares).sum()
        z = logits.logsumexp(-1).square().sum()
        return self.config.moe_aux_loss_coeff * balance + self.config.moe_z_loss_coeff * z


class _ScoreEachToken(nn.Module):
    """The tensors of a sequence classifier, which itself scores only a sequence's last token."""

    def __init__(self, model: nn.Module, hidden: int) -> None:
        super().__init__()
        self.model, self.score = model, nn.Linear(hidden, 1, bias=False)

    def forward(self, tokens: Tensor, logits_to_keep: Tensor, **options: Any) -> Any:
        output = self.model(tokens, **options)
        return SimpleNamespace(logits=self.score(output.last_hidden_state[:, logits_to_keep]), **output)


def _adapted_tensor(name: str) -> str:
    """The tensor that a LoRA factor adds to. Any other name stands for itself."""
    return re.sub(r"\.lora_[AB]\.", ".", name.removeprefix(PEFT_PREFIX))


def _load(source: ModelSource, dtype: torch.dtype) -> nn.Module:
    """In `dtype`, so that the weights are rounded as the trainer's are."""
    shape = source.architecture
    config = copy.deepcopy(shape.hf_config)
    config.num_hidden_layers = shape.num_layers
    if getattr(config, "layer_types", None):
        config.layer_types = config.layer_types[: shape.num_layers]
    # It would list the layers past a cut as unexpected.
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    kind = transformers.AutoModel if shape.head == "scalar" else transformers.AutoModelForCausalLM
    network = kind.from_pretrained(source.folder, config=config, dtype=dtype, experts_implementation="eager")
    known = config.vocab_size
    if shape.vocab_size > known:
        network.resize_token_embeddings(shape.vocab_size, mean_resizing=False)
        for module in filter(None, (network.get_input_embeddings(), network.get_output_embeddings())):
            module.weight.data[known:] = module.weight.data[:known].float().mean(0)
    if shape.head == "scalar":
        network = _ScoreEachToken(network, shape.hidden_size)
        if "score.weight" in source.files.shapes:
            network.score.weight.data = source.files.read("score.weight").to(dtype)
    elif not shape.tied and network.lm_head.weight is network.get_input_embeddings().weight:
        network.lm_head.weight = nn.Parameter(network.lm_head.weight.detach().clone())
    return network


def _places(network: nn.Module, architecture: ModelSpec) -> dict[str, Place]:
    """Where each tensor of a checkpoint lies in the model that transformers builds from it."""
    places: dict[str, Place] = {}
    experts = architecture.experts
    for path, parameter in network.named_parameters():
        layer, _, inner = path.partition(".mlp.")
        block = f"{layer}.{experts.name if experts else 'mlp'}"
        if experts and inner.startswith("experts."):
            gate, up, down = experts.projections
            half = parameter.shape[1] // 2
            parts = {down: slice(None)} if inner.endswith("down_proj") else {gate: slice(half), up: slice(half, None)}
            for expert in range(len(parameter)):
                for part, rows in parts.items():
                    places[f"{block}.experts.{expert}.{part}.weight"] = path, (expert, rows)
        else:
            places[f"{block}.{inner}" if inner == "gate.weight" else path] = path, ...
    return places
