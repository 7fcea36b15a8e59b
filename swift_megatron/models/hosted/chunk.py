"""A hosted stage as Megatron's schedule, DDP and optimizer expect a model chunk to be."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
from megatron.core import tensor_parallel
from megatron.core.enums import ModelType
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from swift_megatron.config import TrainConfig
from swift_megatron.models.hosted.spec import HostedSpec
from swift_megatron.models.hosted.stage import Stage
from swift_megatron.models.hosted.tensor_parallel import split_modules
from swift_megatron.models.lora.factors import LoraFactors
from swift_megatron.parallel.topology import Topology

# Unlike Megatron's, it takes keyword arguments and inputs that need no gradient.
_checkpoint = functools.partial(checkpoint, use_reentrant=False, determinism_check="none")


class HostedChunk(Stage):
    visual = None

    def __init__(
        self,
        spec: HostedSpec,
        own: range,
        config: TrainConfig,
        topology: Topology,
        megatron_config: TransformerConfig,
        vp_stage: int | None,
    ) -> None:
        super().__init__(spec, own, megatron_config.params_dtype, topology.device, topology.layout.tp)
        self.config, self.vp_stage, self.model_type = megatron_config, vp_stage, ModelType.encoder_or_decoder
        self.pg_collection = ProcessGroupCollection.use_mpu_process_groups()
        self.share_embeddings_and_output_weights = spec.tied
        # The other objectives compare log-probs between passes, which dropout would blur.
        self._has_dropout = config.task_spec.base_task in ("sft", "pt")
        self._recomputed = own[: config.recompute_num_layers] if config.recompute_method == "block" else own
        if config.recompute_granularity != "full":
            self._recomputed = range(0)
        if config.recompute_granularity == "selective":
            for norm in (each for each in self.decoder.modules() if type(each).__name__.endswith("RMSNorm")):
                vars(norm)["forward"] = functools.partial(_recomputed_norm, norm.forward)
        if topology.layout.tp > 1:
            split_modules(self, topology.tp)
        if spec.tied and self.pre_process != self.post_process:
            # Both ends then get a bucket of their own, so that the distributed optimizer cuts them alike.
            vars(self.shared_embedding_or_output_weight())["shared_embedding"] = True

    def train(self, mode: bool = True) -> Self:
        for module in self.modules():
            module.training = mode and (self._has_dropout or module is self or isinstance(module, LoraFactors))
        return self

    def head_bias(self, rows: int) -> Tensor | None:
        bias, group = super().head_bias(rows), self.pg_collection.tp
        if bias is None or group.size() == 1:
            return bias
        bias = tensor_parallel.copy_to_tensor_model_parallel_region(bias, group=group)
        return nn.functional.pad(bias, (0, rows * group.size() - len(bias))).chunk(group.size())[group.rank()]

    def run_layer(self, index: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not (index in self._recomputed and self.training and torch.is_grad_enabled()):
            return super().run_layer(index, forward, *args, **kwargs)
        tokens, states = self.running.tokens, tensor_parallel.get_cuda_rng_tracker().get_states()

        def run(*inputs: Any) -> Any:
            self.running.tokens = tokens
            return Stage.run_layer(self, index, forward, *inputs, **kwargs)

        return _checkpoint(run, *args, context_fn=lambda: (contextlib.nullcontext(), _as_at(states)))


def _recomputed_norm(forward: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """transformers' norms otherwise keep two fp32 copies of their input."""
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return _checkpoint(forward, *args, preserve_rng_state=False, **kwargs)


@contextlib.contextmanager
def _as_at(states: Any) -> Iterator[None]:
    """torch restores its own generators for a recomputation, but not Megatron's, which an adapter's dropout uses."""
    tracker = tensor_parallel.get_cuda_rng_tracker()
    current = tracker.get_states()
    tracker.set_states(dict(states))
    try:
        yield
    finally:
        tracker.set_states(current)
