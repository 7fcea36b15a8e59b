"""The reward plugin of these tests."""

import torch.distributed as dist


def id_sum(completion_ids, **_):
    return [float(sum(ids)) for ids in completion_ids]


def low_share(completion_ids, **_):
    return [sum(token < 100 for token in ids) / len(ids) for ids in completion_ids]


def first_id_or_none(completion_ids, **_):
    return [None if ids[0] % 3 == 0 else float(ids[0]) for ids in completion_ids]


def constant(completion_ids, **_):
    return [0.35] * len(completion_ids)


def flat_where_marked(completion_ids, flat, **_):
    return [1.0 if mark else float(sum(ids)) for ids, mark in zip(completion_ids, flat, strict=True)]


def one_short(completion_ids, **_):
    return [0.0] * (len(completion_ids) - 1)


def raises_on_rank_1(completion_ids, **_):
    if dist.get_rank() == 1:
        raise KeyError("no grader here")
    return id_sum(completion_ids)
