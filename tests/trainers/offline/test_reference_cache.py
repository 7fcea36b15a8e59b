import shutil

import numpy as np
import pytest

from swift_megatron.engine.batching.step_batch import StepBatch
from swift_megatron.engine.reference_cache import ReferenceCache
from swift_megatron.errors import RunError
from swift_megatron.types import Completion, Sample
from tests.support.models import make_rows
from tests.support.training import assert_same_run
from tests.trainers.offline.probes import trace_counting_models
from tests.trainers.offline.runs import config_for, on_ranks, rows_file, train_each


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SWIFT_MEGATRON_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def shuffled_epochs(task, policy, reference, folder, **flags):
    """The second epoch has another order, and so for KTO other mismatched answers."""
    held_out = [str(rows_file(folder, make_rows(task, 3, seed=1)))]
    flags |= {"num_train_epochs": 2, "global_batch_size": 4, "micro_batch_size": 2, "dataset_shuffle": True}
    return config_for(task, policy, make_rows(task, 6), folder, ref_model=reference, val_dataset=held_out, **flags)


@pytest.mark.parametrize(
    ("task", "dp", "pp"),
    [("kto", 1, 2), *(pytest.param(task, 2, 2, marks=pytest.mark.slow) for task in ("dpo", "kto"))],
)
@pytest.mark.medium
def test_a_cold_cache_frees_the_reference_and_a_warm_one_never_loads_it(task, dp, pp, policy, reference, tmp_path):
    resident = shuffled_epochs(task, policy, reference, tmp_path)
    cached = resident.replace(precompute_ref_log_probs=True, pipeline_model_parallel_size=pp)
    ranks = on_ranks(trace_counting_models, {"cold": cached, "warm": cached}, dp)
    for runs in ranks:
        assert [runs[name][1:] for name in ("cold", "warm")] == [(1, 0), (0, 0)]
    cold, warm = (ranks[0][name][0] for name in ("cold", "warm"))
    assert warm.lines == cold.lines
    assert_same_run(warm, train_each({"": resident})[""])


@pytest.mark.slow
def test_a_cut_file_and_one_for_other_weights_rows_or_precision_are_not_used(policy, reference, tmp_path, cache):
    folder = shutil.copytree(reference, tmp_path / "reference")
    config = config_for(
        "dpo",
        policy,
        make_rows("dpo", 8),
        tmp_path,
        ref_model=str(folder),
        precompute_ref_log_probs=True,
        train_iters=1,
    )

    def loss_and_loads(**changes):
        trace, loads, _ = on_ranks(trace_counting_models, {"": config.replace(**changes)})[0][""]
        return trace.lines[0]["loss"], loads

    loss, _ = loss_and_loads()
    (file,) = cache.glob("reference-v1/*")
    file.write_bytes(file.read_bytes()[:-4])
    assert loss_and_loads() == (loss, 1)
    assert loss_and_loads(dataset=[str(rows_file(tmp_path, make_rows("dpo", 8, seed=2)))])[1] == 1
    assert loss_and_loads(torch_dtype="bfloat16")[1] == 1
    shutil.copyfile(policy / "model.safetensors", folder / "model.safetensors")
    changed, loads = loss_and_loads()
    assert loads == 1 and abs(changed - loss) > 1e-3


def step(*answers):
    completions = [Completion(np.array(tokens, np.int32), np.ones(len(tokens), np.float32)) for tokens in answers]
    return StepBatch([Sample(0, np.array([1], np.int32), (each,))] for each in completions)


def scored(step_batch):
    return step_batch.with_token_values("reference", [-each.tokens for each in step_batch.completions])


def test_an_interrupted_scoring_leaves_no_file(cache):
    steps = [step([2, 3]), step([4])]

    def interrupted():
        yield scored(steps[0])
        raise KeyboardInterrupt

    store = ReferenceCache(steps, "weights", "float32")
    with pytest.raises(KeyboardInterrupt):
        store.write(interrupted(), "reference")
    assert not store.is_complete() and not list(cache.glob("*/*"))


def test_a_sequence_is_scored_once_and_found_in_any_order():
    steps = [step([2, 3], [4]), step([4], [2, 3]), step([4], [5, 6, 7])]
    store = ReferenceCache(steps, "weights", "float32")
    fresh = list(store.unscored(steps))
    assert [len(step_batch) for step_batch in fresh] == [2, 1]
    store.write(map(scored, fresh), "reference")
    found = ReferenceCache(steps[::-1], "weights", "float32").compute_token_values(step([5, 6, 7], [2, 3]), "reference")
    assert [each.token_values["reference"].tolist() for each in found.completions] == [[-5, -6, -7], [-2, -3]]


def test_other_weights_precision_or_tokens_and_a_cut_file_do_not_count_as_complete():
    steps = [step([2, 3], [4])]
    store = ReferenceCache(steps, "weights", "float32")
    store.write(map(scored, steps), "reference")
    assert ReferenceCache(steps, "weights", "float32").is_complete()
    assert not ReferenceCache(steps, "other weights", "float32").is_complete()
    assert not ReferenceCache(steps, "weights", "bfloat16").is_complete()
    assert not ReferenceCache([step([2, 3], [5])], "weights", "float32").is_complete()
    store.path.write_bytes(store.path.read_bytes()[:-4])
    assert not store.is_complete()


def test_a_folder_that_cannot_be_written_is_named(cache):
    cache.write_text("a file where the folder should be")
    with pytest.raises(RunError, match="SWIFT_MEGATRON_CACHE"):
        ReferenceCache([step([2])], "weights", "float32").write([scored(step([2]))], "reference")
