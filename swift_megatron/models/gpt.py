"""One pipeline chunk of a model: Megatron's GPTModel, ending at the hidden states instead of the logits."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer.transformer_layer import get_transformer_layer_offset
from torch import Tensor, nn

from swift_megatron.models.blocks.mtp import EMBEDDED
from swift_megatron.models.layers.attention import ForwardPass
from swift_megatron.models.layers.carried import Carried
from swift_megatron.models.layers.expert_choices import ExpertChoices
from swift_megatron.models.layers.mtp import MtpLayers
from swift_megatron.models.layers.rope import Rope
from swift_megatron.models.layers.router_losses import RoutedTokens
from swift_megatron.models.spec import ModelSpec
from swift_megatron.models.vision.deepstack import add_after_layers, deepstack_names
from swift_megatron.models.vision.placed import PlacedImages
from swift_megatron.models.vision.tower import Tower
from swift_megatron.ops.attention import AttentionContext, PackedAttention
from swift_megatron.ops.pointwise import rotary_tables
from swift_megatron.parallel.layout import Layout
from swift_megatron.utils.transfer import to_device


class OutputLayer(nn.Module):
    """Hands out the head's operands and leaves the matmul to the fused loss.

    It is called, not read, because Megatron finishes gathering a module's weights just before its forward.
    """

    def __init__(self, weight: nn.Parameter | None) -> None:
        super().__init__()
        self.register_parameter("weight", weight)

    def forward(self, hidden: Tensor, tied_weight: Tensor | None) -> tuple[Tensor, Tensor]:
        weight = self.weight if self.weight is not None else tied_weight
        assert isinstance(weight, Tensor)
        return hidden, weight


class PackedGPT(GPTModel):
    # Under router replay, the policy's chunks get a micro-batch's `choices` from this.
    choices_for: Callable[[Any], ExpertChoices | None] | None = None

    def __init__(
        self, architecture: ModelSpec, layout: Layout, device: torch.device, backend: Any, **arguments: Any
    ) -> None:
        super().__init__(position_embedding_type="none", **arguments)
        self.architecture = architecture
        if self.pre_process and architecture.per_layer_embedding:
            self.embedding.per_layer = architecture.per_layer_embedding.module_spec(None)(config=self.config)
        self.visual: Tower | None = None
        if self.pre_process and architecture.vision:
            # Megatron gathers weights in the order of their modules, and the tower runs before the layers.
            later = {name: self._modules.pop(name) for name in list(self._modules) if name != "embedding"}
            self.visual = Tower(architecture.vision, self.config, self.pg_collection, device)
            self._modules.update(later)
        if architecture.vision:
            add_after_layers(self.decoder.layers, architecture.vision.family.deepstack)
        self.carried_widths = architecture.carried(layout)
        first_layer = get_transformer_layer_offset(self.config, self.vp_stage, self.pg_collection.pp.rank())
        self.carried_in = architecture.carried(layout, first_layer)
        # Megatron's schedule takes an attribute `mtp` for its own block.
        self.mtp_block: MtpLayers | None = None
        self._mtp_inputs: list[Tensor] = []
        if self.post_process and architecture.trained_mtp:
            built = {"pg_collection": self.pg_collection, "vp_stage": self.vp_stage}
            self.mtp_block = MtpLayers(architecture.trained_mtp, self.config, backend, **built)
        ropes = dict.fromkeys(getattr(module, "rope", None) for module in self.modules())
        # Not buffers, so that no cast of the model can round them.
        self.rotary = {rope: rope.frequencies(architecture.hf_config, device) for rope in ropes if rope}
        # transformers rounds the scale to the weights' dtype.
        self.embedding_scale = torch.tensor(architecture.embedding_scale).to(self.config.params_dtype).item()
        if self.post_process:
            weight = self.output_layer.weight
            if architecture.head == "scalar":
                shape = architecture.num_labels, architecture.hidden_size
                weight = nn.Parameter(torch.empty(shape, dtype=self.config.params_dtype))
            # Megatron gathers weights in the order of their modules, and the head runs last.
            del self.output_layer
            self.output_layer: Any = OutputLayer(weight)

    def forward(
        self,
        tokens: Tensor,
        attention: AttentionContext,
        routing: RoutedTokens | None = None,
        choices: ExpertChoices | None = None,
        images: PlacedImages | None = None,
    ) -> Tensor:
        """[t, 1, hidden] states for [t] ids; under SP, this rank's t / tp of them.

        Between chunks the last axis has the architecture's `pipeline_width`. Every chunk gets the `images`.
        """
        hidden, carried = None, Carried()
        if self.pre_process:
            hidden = self._embed(tokens, carried, images)
            if torch.is_grad_enabled() and not hidden.requires_grad and self.config.recompute_granularity == "full":
                # Recompute runs backward only for an input that needs a gradient; a frozen embedding's does not.
                hidden = hidden.detach().requires_grad_()
        elif self.carried_widths:
            self.set_input_tensor(carried.parted(self.decoder.input_tensor, self.carried_widths, self.carried_in))
        tables = self.rope_tables(attention, images)
        forward_pass = ForwardPass(attention, tables, routing, carried, choices)
        output = self.decoder(hidden_states=hidden, attention_mask=None, packed_seq_params=forward_pass)
        if self.mtp_block:
            self._mtp_inputs[:] = [carried[EMBEDDED]]
        return carried.joined(output, self.carried_widths) if self.carried_widths and not self.post_process else output

    def take_mtp_inputs(self) -> Tensor:
        """The embeddings of the pass that has just run."""
        return self._mtp_inputs.pop()

    def rope_tables(
        self, attention: AttentionContext, images: PlacedImages | None, depth: int = 0
    ) -> dict[Rope, Tensor]:
        """At a `depth` of multi-token prediction a token turns as the one that many before it does.

        In text that changes no distance, and is left out.
        """
        vision, rotary = self.architecture.vision, self._rotary_for(attention)
        if not (images and vision and (mrope := vision.family.mrope)):
            return {rope: rotary_tables(attention.positions, *each) for rope, each in rotary.items()}
        device = attention.positions.device
        by_axis = to_device(images.of_own_tokens(functools.partial(mrope.positions, behind=depth)).T, device)
        return {
            rope: rotary_tables(by_axis[:, to_device(mrope.axes(frequencies.shape[-1]), device)], frequencies, scale)
            for rope, (frequencies, scale) in rotary.items()
        }

    def _rotary_for(self, attention: AttentionContext) -> dict[Rope, tuple[Tensor, float]]:
        """Beyond the length limit, each token gets the frequencies of its own sequence."""
        spec = self.architecture
        if not (spec.length_limit and isinstance(attention, PackedAttention)):
            return self.rotary
        # A pack leaves out a sequence's last token, unless a scalar head scores that one.
        layout, unread = attention.layout, int(spec.head == "vocabulary")
        if layout.longest_sequence + unread <= spec.length_limit:
            return self.rotary
        rotary = {}
        for rope, (_, scale) in self.rotary.items():
            if (frequencies := rope.frequencies_by_segment(spec.hf_config, layout.pack, unread)) is None:
                # No flag bounds what a reward model reads through its own tokenizer.
                raise spec.length_error(layout.longest_sequence + unread, "A model was given", sampled=False)
            rotary[rope] = to_device(frequencies.numpy()[layout.segments, None], attention.device), scale
        return rotary

    def _embed(self, tokens: Tensor, carried: Carried, images: PlacedImages | None) -> Tensor:
        if self.visual and images:
            tokens = tokens.masked_fill(tokens < 0, self.visual.spec.family.stand_in_id)
        # Megatron leaves a transpose's strides, with which torch multiplies by a frozen weight one row at a time.
        hidden = self.embedding(input_ids=tokens[None], position_ids=None).squeeze(1).unsqueeze(1)
        if self.embedding_scale != 1:
            hidden = hidden * self.embedding_scale
        hidden = self._spare_padding(tokens, hidden)
        if self.visual:
            hidden, deepstack = self.visual(hidden, images)
            if deepstack:
                names = deepstack_names(range(len(deepstack)))
                hidden = carried.write(dict(zip(names, deepstack, strict=True)), hidden)
        if self.architecture.trained_mtp:
            hidden = carried.write({EMBEDDED: hidden}, hidden)
        if not self.architecture.per_layer_embedding:
            return hidden
        inputs = self.embedding.per_layer(tokens, hidden, functools.partial(self._spare_padding, tokens))
        return carried.write(inputs, hidden)

    def _spare_padding(self, tokens: Tensor, hidden: Tensor) -> Tensor:
        padding = self.architecture.hf_config.pad_token_id
        if padding is None or not hidden.requires_grad:
            return hidden
        # transformers trains no input embedding for this id, even where it also ends each turn.
        own = tokens.view(-1, len(hidden))[self.pg_collection.tp.rank() if self.config.sequence_parallel else 0]
        return torch.where((own == padding)[:, None, None], hidden.detach(), hidden)

    def head_operands(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """[n, k] inputs and this rank's [rows, k] weight, whose matmul is its shard of the head's output."""
        head: Callable[..., tuple[Tensor, Tensor]] = self.output_layer
        if self.architecture.logit_scale != 1 and self.architecture.head == "vocabulary":
            hidden = hidden * self.architecture.logit_scale
        return head(hidden, self.shared_embedding_or_output_weight())
