"""Whatever JSON a request holds, it is read or refused as the client's mistake."""

import json

from hypothesis import given, settings
from hypothesis import strategies as st

from swift_megatron.envs.agent.protocol import ApiError, ChatRequest, read_request

KEYS = st.sampled_from(["type", "function", "name", "strict", "role", "content", "include_usage"])
LEAVES = st.none() | st.booleans() | st.integers(-1, 3) | st.sampled_from(["", "function", "required", "none", "add"])
VALUES = st.recursive(LEAVES, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner), max_leaves=6)
NAMES = st.sampled_from([*ChatRequest.model_fields, "response_format", "temperature", "unheard_of"])
SOUND = {"messages": [{"role": "user", "content": "a"}], "tools": [{"type": "function", "function": {"name": "add"}}]}


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(NAMES, VALUES)
def test_a_parameter_is_kept_overridden_or_named_in_the_refusal(name, value):
    try:
        request, overridden = read_request(json.dumps(SOUND | {name: value}).encode())
    except ApiError as error:
        assert (error.status, error.param) == (400, name)
        return
    kept = request.model_dump(exclude_unset=True).get(name)
    assert value is None or name in overridden or kept in (value, [value])
