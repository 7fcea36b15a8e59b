"""Which way a metric improves."""

_LOWER_IS_BETTER = ("loss", "kl", "ppl", "mae")


def should_rise(key: str, greater_is_better: bool | None = None) -> bool:
    """`key` has neither `eval_` nor a dataset's name."""
    if greater_is_better is not None:
        return greater_is_better
    return not (key.endswith(_LOWER_IS_BETTER) or key.startswith("loss_"))
