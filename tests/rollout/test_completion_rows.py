"""A logged completion leads back to its row, whichever way its prompt came."""

import json
from pathlib import Path

import numpy as np
import pytest

from swift_megatron.rollout.completion_rows import completion_rows
from swift_megatron.rollout.episodes import Episode, Group
from swift_megatron.types import Origin, Sample
from tests.checkpoint.support import SMALL, resumable
from tests.rollout.asynchronous.support import MULTI_TURN, PLUGIN, lines, run


class Digits:
    def decode(self, ids, skip_special_tokens):
        return "".join(map(str, ids))


def rows_of(origin=None, **columns):
    ids, reward = np.array([1], np.int32), np.ones(1)
    prompt = Sample(0, ids, columns=columns, origin=origin)
    episodes = [Episode(ids, np.ones(1, bool), np.zeros(1), 0, reward, truncated) for truncated in (False, True)]
    episodes.append(Episode.dropped(prompt, 0, reward, "It failed"))
    return completion_rows([Group(prompt, episodes, [1.0])], None, ["one"], Digits())


def test_an_evaluations_rows_have_a_finish_reason_and_no_advantage():
    rows = rows_of()
    assert [row.get("finish_reason") for row in rows] == ["stop", "length", None]
    assert not {"advantage", "gold", "row"} & {key for row in rows for key in row}


@pytest.mark.parametrize(
    ("columns", "gold"),
    [({"solution": 0, "answer": "1"}, 0), ({"solution": "", "ground_truth": ["a"]}, ["a"]), ({"answer": None}, None)],
)
def test_the_gold_answer_is_the_first_column_with_a_value(columns, gold):
    assert rows_of(**columns)[0].get("gold") == gold


@pytest.mark.parametrize(("dataset", "file"), [("./data/a.jsonl", None), ("data", "data/a.jsonl")])
def test_a_file_is_named_only_where_the_dataset_is_not_that_file(dataset, file):
    row = rows_of(Origin(dataset, "data/a.jsonl", 7))[0]
    assert (row["dataset"], row.get("file"), row["row"]) == (dataset, file, 7)


@pytest.mark.medium
def test_every_source_of_rollouts_logs_the_line_of_its_prompt_also_after_a_resume(tiny_model, tmp_path):
    dataset, model = tmp_path / "prompts.jsonl", tiny_model("llama", **SMALL)
    # With the blank lines, a line's number is not its row's index.
    given = {2 * n + 1: {"prompt": [{"role": "user", "content": f"Say {n}"}], "solution": f"{n}"} for n in range(9)}
    dataset.write_text("".join(f"{json.dumps(row)}\n\n" for row in given.values()))

    def configure(name, **flags):
        flags |= {"external_plugins": [PLUGIN], "reward_funcs": ["delayed"], "log_completions": True}
        flags |= {"train_iters": 2, "save_steps": 1, "dataset_shuffle": True, "micro_batch_size": 8}
        return resumable("grpo", model, dataset, tmp_path / name, **flags)

    queued = {"async_generate": True, **MULTI_TURN}
    configs = [configure("plain"), configure("streamed", streaming=True), configure("queued", **queued)]
    configs.append(configure("resumed", resume_from_checkpoint=str(tmp_path / "queued" / "checkpoint-1"), **queued))
    run(*configs)

    for config in configs:
        rows = lines(config, "completions.jsonl")
        assert rows[-1]["step"] == 2
        for row in rows:
            assert given[row["row"]] == {"prompt": row["prompt"], "solution": row["gold"]}, Path(config.output_dir).name
            assert row["dataset"] == str(dataset) and "file" not in row
        cut = [row["finish_reason"] == "length" for row in rows if row["step"] == 2]
        assert np.mean(cut) == lines(config)[-1]["completions/clipped_ratio"]
