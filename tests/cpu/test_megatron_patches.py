import torch
import torch.nn.functional as F

from swift_megatron.parallel.layout import Layout
from swift_megatron.parallel.topology import join_ranks
from tests.support.ranks import run_ranks
from tests.support.training import make_config


class Projection(torch.nn.Linear):
    """Stands where attention would. Like Megatron's, it leaves its bias for the layer to add."""

    def __init__(self, config, **_):
        super().__init__(config.hidden_size, config.hidden_size)

    def forward(self, hidden, **_):
        return F.linear(hidden, self.weight), self.bias


def passes_of_a_layer(config):
    """For each kind of MLP: the training pass, the pass without gradients, and the layer written out in torch."""
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer.transformer_config import TransformerConfig
    from megatron.core.transformer.transformer_layer import TransformerLayer

    join_ranks(Layout.of(config, 1), 180)
    results = []
    for activation, gated, bias in ((F.gelu, True, False), (F.relu, False, True), (F.silu, True, False)):
        options = {"activation_func": activation, "gated_linear_unit": gated, "add_bias_linear": bias}
        options |= {"bias_activation_fusion": activation is F.silu, "use_cpu_initialization": True}
        shape = TransformerConfig(num_layers=1, hidden_size=16, num_attention_heads=2, hidden_dropout=0.0, **options)
        submodules = get_gpt_layer_local_spec(normalization="RMSNorm").submodules
        submodules.self_attention = Projection
        layer, hidden = TransformerLayer(shape, submodules), torch.randn(5, 1, 16)
        for parameter in layer.parameters():
            torch.nn.init.normal_(parameter, std=0.5)
        trained, _ = layer(hidden, attention_mask=None)
        with torch.no_grad():
            scored, _ = layer.eval()(hidden, attention_mask=None)
            attention, first, second = layer.self_attention, layer.mlp.linear_fc1, layer.mlp.linear_fc2
            hidden = hidden + F.linear(layer.input_layernorm(hidden), attention.weight, attention.bias)
            wide = F.linear(layer.pre_mlp_layernorm(hidden), first.weight, first.bias)
            active = activation(wide.chunk(2, -1)[0]) * wide.chunk(2, -1)[1] if gated else activation(wide)
            results.append((trained.detach(), scored, hidden + F.linear(active, second.weight, second.bias)))
    return results


def test_a_pass_without_gradients_equals_the_training_pass_whatever_the_layer(tiny_model, dataset):
    config = make_config("sft", tiny_model(), dataset("sft"))
    for trained, scored, expected in run_ranks(1, passes_of_a_layer, config)[0]:
        torch.testing.assert_close(scored, trained)
        torch.testing.assert_close(scored, expected)
