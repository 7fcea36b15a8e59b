from swift_megatron.models.families import read_spec
from swift_megatron.models.flops import forward_flops


def test_a_sliding_window_costs_only_the_keys_within_it(tiny_model):
    full, windowed = (read_spec(tiny_model(family), "--model") for family in ("llama", "mistral"))
    segments = [(5, 0), (9, 5), (3, 20)]
    hidden = sum(max(0, prefix + index + 1 - 7) for length, prefix in segments for index in range(length))
    # Four layers, with two matmuls of two operations for each of 32 channels.
    assert forward_flops(full, segments, 2) - forward_flops(windowed, segments, 2) == hidden * 4 * 4 * 32
