"""Numbers and durations as people read them."""


def format_duration(seconds: float) -> str:
    """For example `45s`, `3m 7s` or `1d 2h 0m 5s`."""
    minutes, second = divmod(round(seconds), 60)
    hours, minute = divmod(minutes, 60)
    days, hour = divmod(hours, 24)
    larger = [(days, f"{days}d"), (hours, f"{hour}h"), (minutes, f"{minute}m")]
    return " ".join([text for whole, text in larger if whole] + [f"{second}s"])


def format_number(value: float) -> str:
    """Four significant digits, or all the digits of a large whole part."""
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e9 else f"{value:.4g}"
