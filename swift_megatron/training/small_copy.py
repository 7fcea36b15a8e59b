"""One training step of a small random model in a layout, beside plain transformers.

Each rank gets the model in a folder of its own and checks its own shards, so the ranks need share no disk.
"""

import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from swift_megatron.config import TrainConfig
from swift_megatron.engine.batching.sharing import packed_length
from swift_megatron.engine.batching.step_batch import StepBatch
from swift_megatron.engine.learner import Learner
from swift_megatron.engine.pipeline import LossOutput, Pipeline
from swift_megatron.engine.scoring import Forward
from swift_megatron.models.hosted.describe import describe as host
from swift_megatron.models.model import ShardedModel
from swift_megatron.models.shrunken import SPECIAL_IDS, CannotShrink, random_model
from swift_megatron.models.source import ModelSource
from swift_megatron.models.weights.initial_values import InitialValues
from swift_megatron.parallel.collectives import from_main_rank, gather_objects
from swift_megatron.parallel.topology import Topology
from swift_megatron.types import Completion, Sample

LOGPROB_LIMIT, GRADIENT_LIMIT = 2e-4, 1e-3
# A gradient smaller than this share of the model's largest is mostly rounding, and is held to that share.
_GRADIENT_FLOOR = 1e-3
# Some of a GPU's kernels multiply fp32 numbers with ten bits of mantissa.
_GPU_SLACK = 20
_PLAIN_FLAGS = {
    "tuner_type": "full",
    "fp8_format": None,
    "transformer_impl": "local",
    "main_grads_dtype": "fp32",
    "optimizer": "adam",
    "use_distributed_optimizer": False,
    "use_precision_aware_optimizer": False,
    "optimizer_cpu_offload": False,
    "overlap_grad_reduce": False,
    "overlap_param_gather": False,
    "moe_aux_loss_coeff": 0.0,
    "moe_z_loss_coeff": 0.0,
    "micro_batch_size": 1,
    "max_tokens_per_microbatch": None,
}


@dataclass(frozen=True)
class Errors:
    """The largest absolute error of a log-prob, and the largest relative one of a gradient, which is `tensor`'s."""

    logprobs: float
    gradient: float = 0.0
    tensor: str = ""

    def fault(self, slack: float = 1.0) -> str | None:
        if not self.logprobs <= slack * LOGPROB_LIMIT:
            return f"log-probs differ from transformers' by up to {self.logprobs:.2g}"
        if not self.gradient <= slack * GRADIENT_LIMIT:
            return f"the gradient of {self.tensor} differs from transformers' by {self.gradient:.2g} of its norm"
        return None


class SmallCopy:
    """The constructor and all methods but `plain_logprobs` are collective.

    Attributes:
        plain: On the main rank, the model in transformers.
    """

    def __init__(
        self, hf_config: Any, config: TrainConfig, topology: Topology, folder: Path, seed: int, *, hosted: bool = False
    ) -> None:
        """With `hosted`, transformers' layers run the copy even if its family could."""
        self._hosted = hosted
        self.config, self.topology, self.folder = config.model_copy(update=_PLAIN_FLAGS), topology, folder
        self.slack = _GPU_SLACK if topology.device.type == "cuda" else 1

        def weights() -> Any:
            self.plain = random_model(hf_config, seed, towers=True)
            return self.plain

        self.source = self._on_every_rank(weights, "weights")
        self.source.architecture.check_layout(topology.layout)
        if (hosting := self.source.architecture.hosting) and hosting.mode != "shared":
            # As in a run. Where a model picks keys, it may break their ties by a row's length.
            self.config = self.config.model_copy(update={"share_prompts": False})
        self.pipeline = Pipeline(self.config, topology)
        self.packs = _packs(seed, min(self.source.architecture.vocab_size, 250))
        # Saved as if they were weights, the gradients come back under our names and in our shards.
        self._gradients = InitialValues(self._on_every_rank(self._plain_gradients, "gradients"), seed=0)
        self._logprobs: Any = from_main_rank(lambda: self._logprobs)

    def plain_logprobs(self, model: nn.Module) -> Tensor:
        """Each sequence is read alone."""
        device, logprobs = self.topology.device, []
        for sample in self.packs.samples:
            for completion in sample.completions:
                ids = torch.from_numpy(np.concatenate([sample.prompt, completion.tokens])).to(device, torch.int64)
                logits = model.to(device)(input_ids=ids[None, :-1], use_cache=False).logits[0, len(sample.prompt) - 1 :]
                logprobs.append(logits.float().log_softmax(-1).gather(1, ids[len(sample.prompt) :, None])[:, 0])
        return torch.cat(logprobs)

    def compare(self) -> Errors:
        """Leaves `learner` with its gradients."""
        model = ShardedModel(self.source, self.config, self.topology, torch.float32, trainable=True)
        self.learner = Learner(model, self.config, lr=1e-2, total_steps=1)
        logprob_error = float(np.abs(self.logprobs() - self._logprobs).max())
        self._backward()
        own = []
        for shard in model.shards:
            if shard.parameter.is_floating_point():
                expected = self._gradients.of(shard).double()
                trained = shard.parameter.requires_grad
                ours = vars(shard.parameter)["main_grad"][shard.rows].cpu() if trained else 0
                own.append((float((expected - ours).norm()), float(expected.norm()), shard.name))
        logprob_errors, shards = zip(*gather_objects((logprob_error, own)), strict=True)
        norms = [each for of_rank in shards for each in of_rank]
        least = _GRADIENT_FLOOR * max(size for _, size, _ in norms)
        errors = [(math.inf if math.isnan(error) else error / max(size, least), name) for error, size, name in norms]
        return Errors(float(np.max(logprob_errors)), *max(errors))

    def logprobs(self) -> Any:
        """Ours, from a pass without gradients."""
        scored = self.pipeline.compute_token_values(self.learner.chunks, self.packs, "logprobs", Forward.logprobs)
        return np.concatenate([each.token_values["logprobs"] for each in scored.completions])

    def _backward(self) -> None:
        # Every replica runs all the packs. This factor cancels the learner's division by the tokens of all replicas.
        tokens = packed_length(self.packs.samples, share_prompts=False)
        self.pipeline.fixed_plan = [[index] for index in range(len(self.packs))]
        self.pipeline.fixed_plan += [[]] * (-len(self.packs) % self.topology.layout.micro_batch_multiple)

        def forward_step(packs: Iterator[list[Sample]], chunk: nn.Module) -> tuple[Tensor, Callable[..., LossOutput]]:
            forward = Forward.run(chunk, self.pipeline.pack(next(packs)))
            batch = forward.batch
            return forward.hidden, lambda _: (tokens * (forward.logprobs() * batch.weights).sum(), batch.num_tokens, {})

        self.learner.zero_grad()
        self.pipeline.run(self.learner.chunks, self.packs, forward_step, self.pipeline.pack_length)
        self.pipeline.fixed_plan = None

    def _plain_gradients(self) -> Any:
        """A model whose weights are transformers' gradients."""
        gradients, logprobs = copy.deepcopy(self.plain), self.plain_logprobs(self.plain)
        weights = np.concatenate([each.weights for each in self.packs.completions])
        logprobs.backward(torch.from_numpy(weights).to(logprobs))
        self._logprobs = logprobs.detach().cpu().numpy()
        pairs = zip(*(each.state_dict(keep_vars=True).values() for each in (self.plain, gradients)), strict=True)
        for weight, place in pairs:
            if weight.is_floating_point():
                place.data.copy_(torch.zeros(()) if weight.grad is None else weight.grad.cpu())
        return gradients

    def _on_every_rank(self, make: Callable[[], Any], name: str) -> ModelSource:
        """The main rank makes and saves a model, and sends its files, or its failure, to the others."""
        folder = self.folder / name

        def saved() -> dict[str, bytes] | CannotShrink:
            try:
                make().save_pretrained(folder)
            except CannotShrink as error:
                return error
            except Exception as error:  # A model's code raises whatever it likes.
                cause = " ".join(str(error).split()).rstrip(".")[:300]
                return CannotShrink(f"transformers fails on its small copy with {type(error).__name__}: {cause}")
            return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}

        if isinstance(files := from_main_rank(saved), CannotShrink):
            raise files
        if not self.topology.is_main:
            folder.mkdir()
            for file, content in files.items():
                (folder / file).write_bytes(content)
        source = ModelSource.find(str(folder), "--model", trust_remote_code=self.config.trust_remote_code)
        if self._hosted and source.architecture.hosting is None:
            return replace(source, architecture=host(source.architecture.hf_config), form=None).with_files(folder)
        return source


def _packs(seed: int, vocabulary: int) -> StepBatch:
    """Two packs of pairs. The prompts of the first also share their start, as with a system prompt."""
    rng = np.random.default_rng([seed, 16])

    def ids(count: int) -> Any:
        return rng.integers(min(SPECIAL_IDS, vocabulary // 2), vocabulary, count, dtype=np.int32)

    def sample(prompt: Any, *lengths: int) -> Sample:
        return Sample(
            0, prompt, tuple(Completion(ids(n), rng.uniform(0.5, 1.5, n).astype(np.float32)) for n in lengths)
        )

    start = ids(17)
    long = [sample(np.append(start, ids(6)), 15, 4), sample(np.append(start, ids(2)), 1, 10)]
    return StepBatch([long, [sample(ids(3), 5, 14)]])
