"""A reward plugin that a tiny random model can learn."""


def low_ids(completion_ids, **_):
    """The share of a completion's tokens that have an id below 100."""
    return [sum(token < 100 for token in ids) / len(ids) for ids in completion_ids]
