"""A model folder's own code: Llama, with each token's embedding added to the next token's."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM


class ShiftedConfig(LlamaConfig):
    model_type = "shifted"


class ShiftedForCausalLM(LlamaForCausalLM):
    config_class = ShiftedConfig

    def forward(self, input_ids, position_ids=None, **options):
        if position_ids is None:
            position_ids = torch.arange(input_ids.shape[1], device=input_ids.device)[None]
        embedded = self.get_input_embeddings()(input_ids)
        # Right in a plain pack, but a second completion's neighbour is not its prompt.
        embedded = embedded + embedded.roll(1, 1) * (position_ids > 0)[..., None]
        return super().forward(inputs_embeds=embedded, position_ids=position_ids, **options)
