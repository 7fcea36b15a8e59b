from hypothesis import given, settings
from hypothesis import strategies as st

from swift_megatron.errors import ConfigError
from swift_megatron.parallel.layout import Layout

ends = st.none() | st.integers(1, 12)


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.integers(1, 40), st.integers(2, 5), st.integers(1, 3), ends, ends)
def test_layers_are_shared_out_evenly_whenever_they_can_be(layers, pp, vpp, first, last):
    layout = Layout(world=pp, pp=pp, vpp=vpp, first_stage_layers=first, last_stage_layers=last)
    fixed = [count for count in (first, last) if count]
    left, free = layers - sum(fixed), pp - len(fixed)
    possible = all(count >= vpp for count in fixed) and (left >= free * vpp if free else left == 0)
    try:
        chunks = layout.chunk_layers(layers)
    except ConfigError:
        assert not possible
        return
    stages = [sum(chunks[stage::pp]) for stage in range(pp)]
    assert possible and len(chunks) == pp * vpp and sum(chunks) == layers and min(chunks) >= 1
    assert first in (None, stages[0]) and last in (None, stages[-1])
    shared = stages[bool(first) : pp - bool(last)]
    assert shared == sorted(shared, reverse=True) and (not shared or shared[0] - shared[-1] <= 1)
