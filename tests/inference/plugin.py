def divisible(completion_ids, **_):
    return [float(sum(ids) % 3 == 0) for ids in completion_ids]


def add(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: One.
        b: The other.
    """
    return a + b


def silent(completions, **_):
    return [None] * len(completions)
