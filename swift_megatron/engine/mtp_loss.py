"""The loss of the multi-token-prediction layers.

At depth k, the place of token i holds its embedding joined with the state of token i - 1 at depth k - 1, and predicts
token i + 1. So every depth has the main loss's targets, less those of each sequence's first k places.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from torch import Tensor

from swift_megatron.config import TrainConfig
from swift_megatron.engine.batching.micro_batch import MicroBatch
from swift_megatron.engine.pipeline import LossOutput
from swift_megatron.engine.scoring import Forward
from swift_megatron.models.gpt import PackedGPT
from swift_megatron.models.layers.attention import ForwardPass
from swift_megatron.ops.attention import PackedAttention
from swift_megatron.ops.packing import Indices, cut_off_starts, lay_out, previous_rows
from swift_megatron.parallel.topology import Topology
from swift_megatron.types import Sample
from swift_megatron.utils.metrics import Metric


def count_targets(samples: Sequence[Sample], depths: int) -> list[int]:
    """For each depth k, the scored tokens that have more than k tokens before them."""
    places = [np.zeros(0, np.int64)]
    for sample in samples:
        for completion in sample.completions:
            for sequence, part in completion.sequences(sample.prompt):
                places.append(np.flatnonzero(completion.weights[part]) + len(sequence) - (part.stop - part.start))
    joined = np.concatenate(places)
    return [int((joined > depth).sum()) for depth in range(1, depths + 1)]


class MtpLoss:
    """Of one step, whose `tokens` are the factor that `step_loss` puts on every loss."""

    def __init__(self, config: TrainConfig, topology: Topology, samples: Sequence[Sample], tokens: int) -> None:
        self._config, self._topology, self._depths = config, topology, config.mtp_num_layers or 0
        self.counts = {f"mtp_{depth}_loss": each for depth, each in enumerate(count_targets(samples, self._depths), 1)}
        self._targets = [max(count, 1) for count in self.counts.values()]
        self._factor = config.mtp_loss_scaling_factor / self._depths * tokens

    def added_to(self, main_loss: Callable[[], LossOutput], policy: Forward, loss_scale: Tensor) -> LossOutput:
        """The metrics get a key for each depth, and their `loss` stays the main loss."""
        # The layers come before the head in the order in which Megatron gathers weights.
        depths = list(self._run_depths(policy))
        loss, tokens, metrics = main_loss()
        counts = count_targets(policy.batch.samples, self._depths)
        for depth, (forward, own, total) in enumerate(zip(depths, counts, self._targets, strict=True), 1):
            share = -forward.weighted_logprob(grad=-self._factor / total * loss_scale) / total
            loss = loss + (self._factor * share).float()
            # The counts of a step add up to 1, so that a log line is a mean over steps, as that of `loss` is.
            metrics[f"mtp_{depth}_loss"] = Metric("mean", share.detach(), torch.full_like(share, own / total))
        return loss, tokens, metrics

    def _run_depths(self, policy: Forward) -> Iterator[Forward]:
        chunk, batch, hidden = policy.chunk, policy.batch, policy.hidden
        assert isinstance(chunk, PackedGPT) and chunk.mtp_block is not None
        embedded = chunk.take_mtp_inputs()
        if self._config.mtp_decoder_input_detach:
            embedded = embedded.detach()
        layout = batch.attention.layout
        previous = batch.tensor(self._own(previous_rows(layout, self._topology.cp.size())), torch.int64)
        positions = batch.tensor(layout.positions, torch.int64)[batch.sources]
        for depth in range(1, self._depths + 1):
            tables = chunk.rope_tables(batch.attention, batch.images, depth=depth)
            forward_pass = ForwardPass(self._attention(batch, depth), tables)
            if batch.routing:
                # A place that this depth lacks counts as padding, which is the last segment.
                segments = np.where(layout.positions < depth, len(layout.pack) - 1, layout.segments)
                routed = batch.tensor(self._own(segments), torch.int64)
                forward_pass.routing = dataclasses.replace(batch.routing, segments=routed)
            hidden = chunk.mtp_block(
                depth, embedded, self._of_whole_pack(hidden).index_select(0, previous), forward_pass
            )
            weights = batch.weights.index_copy(0, batch.slots, batch.weights[batch.slots] * (positions >= depth))
            yield Forward(chunk, dataclasses.replace(batch, weights=weights), hidden)

    def _attention(self, batch: MicroBatch, depth: int) -> PackedAttention:
        topology = self._topology
        return PackedAttention(
            lay_out(cut_off_starts(batch.attention.layout.pack, depth), topology.cp.size(), topology.cp.rank()),
            topology.device,
            topology.cp,
            cp_comm_type=topology.layout.cp_comm_type,
            transformer_engine=self._config.transformer_impl == "transformer_engine",
        )

    def _own(self, values: Indices) -> Indices:
        """Of a value for each of this CP rank's tokens, those of the tokens whose states it holds under SP."""
        tp = self._topology.tp
        return np.split(values, tp.size())[tp.rank()] if self._topology.layout.sequence_parallel else values

    def _of_whole_pack(self, hidden: Tensor) -> Tensor:
        """All ranks' states, rank after rank. Backward sums each one's gradient over the ranks that read it."""
        topology = self._topology
        for group in (topology.tp, topology.cp) if topology.layout.sequence_parallel else (topology.cp,):
            if group.size() > 1:
                hidden = gather_from_sequence_parallel_region(hidden, tensor_parallel_output_grad=True, group=group)
        return hidden
