import numpy as np
import pytest

from swift_megatron.engine.reference_cache import ReferenceCache
from tests.trainers.offline.test_reference_cache import cache, scored, step  # noqa: F401

STEPS = [step([2, 3], [4])]


@pytest.fixture
def path():
    store = ReferenceCache(STEPS, "weights", "float32")
    store.write(map(scored, STEPS), "reference")
    return store.path


def test_any_flipped_bit_is_found(path):
    whole = path.read_bytes()
    for place in range(len(whole)):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        assert not ReferenceCache(STEPS, "weights", "float32").is_complete()


def test_a_file_of_the_first_release_opens_unchanged_unless_it_cannot_be_log_probs(path):
    floats = path.read_bytes()[:12]
    for value in (0, np.nan, 2):
        path.write_bytes(np.full(3, value, np.float32).tobytes())
        assert not ReferenceCache(STEPS, "weights", "float32").is_complete()
    path.write_bytes(floats)
    store = ReferenceCache(STEPS, "weights", "float32")
    assert store.is_complete() and path.read_bytes() == floats
    path.unlink()
    found = store.compute_token_values(STEPS[0], "reference").completions
    assert [each.token_values["reference"].tolist() for each in found] == [[-2, -3], [-4]]
