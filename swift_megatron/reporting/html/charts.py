"""Line charts as inline SVG. Colours and line styles come from the page's stylesheet."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from html import escape
from itertools import groupby

from swift_megatron.reporting.formatting import format_number
from swift_megatron.reporting.html.runs import Curve

MAX_POINTS = 300
_WIDTH, _HEIGHT = 400, 220
_LEFT, _RIGHT, _TOP, _BOTTOM = 58, 384, 10, 186
_MAX_MARKERS = 40
# A curve whose peak is this many times its median is flat on a linear axis.
_SPIKE_RATIO = 100


@dataclass(frozen=True)
class Series:
    label: str
    css_class: str
    curve: Curve
    is_eval: bool


@dataclass(frozen=True)
class Bucket:
    """Neighbouring points, drawn as their mean inside a band from the lowest to the highest."""

    step: float
    mean: float
    low: float
    high: float


@dataclass(frozen=True)
class Axis:
    """Labels by value. Values from `low` to `high` fall between the pixels `start` and `end`."""

    ticks: dict[float, str]
    low: float
    high: float
    start: float
    end: float
    scale: Callable[[float], float] = float

    def pixel(self, value: float) -> float:
        share = (self.scale(value) - self.scale(self.low)) / (self.scale(self.high) - self.scale(self.low))
        return round(self.start + share * (self.end - self.start), 1)


def thin(curve: Curve) -> list[Bucket]:
    """At most MAX_POINTS buckets, which keep every extreme. One without a finite value is all NaN."""
    size = math.ceil(len(curve) / MAX_POINTS)
    buckets = []
    for start in range(0, len(curve), size):
        steps, values = zip(*curve[start : start + size], strict=True)
        finite = [value for value in values if math.isfinite(value)] or [math.nan]
        buckets.append(Bucket(statistics.fmean(steps), statistics.fmean(finite), min(finite), max(finite)))
    return buckets


def round_ticks(low: float, high: float, min_gap: float = 0.0) -> list[float]:
    """Two to seven multiples of 1, 2 or 5 times a power of ten, which enclose `low` and `high`."""
    if high - low <= 1e-6 * max(abs(low), abs(high)) or high - low < 1e-30:
        margin = abs(high) / 10 if abs(high) > 1e-30 else 1.0
        low, high = low - margin, high + margin
    rough = max((high - low) / 5, min_gap)
    power = 10.0 ** math.floor(math.log10(rough))
    gap = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= rough * (1 - 1e-9))
    return [index * gap for index in range(math.floor(low / gap + 1e-9), math.ceil(high / gap - 1e-9) + 1)]


def render_chart(key: str, series: Sequence[Series]) -> str:
    values = [value for one in series for _, value in one.curve if math.isfinite(value)] or [0.0]
    x, y = _step_axis(max(one.curve[-1][0] for one in series)), _value_axis(values)
    note = "" if y.scale is float else " <small>log scale</small>"
    return (
        f'<figure data-key="{escape(key)}"><figcaption>{escape(key)}{note}</figcaption>'
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(key)} by step">'
        f"{_grid(x, y)}{''.join(_draw(one, x, y) for one in series)}</svg>"
        f'<ul class="legend">{"".join(map(_legend_entry, series))}</ul></figure>'
    )


def _step_axis(last_step: int) -> Axis:
    end = max(last_step, 1)
    ticks = {tick: f"{tick:,.0f}" for tick in round_ticks(0, end, min_gap=1) if tick <= end}
    return Axis(ticks, 0, end, _LEFT, _RIGHT)


def _value_axis(values: Sequence[float]) -> Axis:
    low, high = min(values), max(values)
    if low > 1e-30 and high > _SPIKE_RATIO * statistics.median(values):
        powers = [10.0**power for power in round_ticks(math.log10(low), math.log10(high), min_gap=1) if power < 308]
        labels = {tick: f"{tick:g}" for tick in powers}
        return Axis(labels, powers[0], max(powers[-1], high), _BOTTOM, _TOP, math.log10)
    ticks = round_ticks(low, high)
    return Axis({tick: _tick_label(tick, ticks) for tick in ticks}, ticks[0], ticks[-1], _BOTTOM, _TOP)


def _tick_label(tick: float, ticks: Sequence[float]) -> str:
    """Just enough digits to tell neighbours apart, in one notation for the whole axis."""
    gap_power = math.floor(math.log10(ticks[1] - ticks[0]) + 1e-6)
    top_power = math.floor(math.log10(max(abs(ticks[0]), abs(ticks[-1]))) + 1e-6)
    if -3 <= top_power < 6:
        return f"{tick:,.{max(-gap_power, 0)}f}"
    return f"{tick:.{max(top_power - gap_power, 0)}e}".replace("e-0", "e-").replace("e+0", "e") if tick else "0"


def _grid(x: Axis, y: Axis) -> str:
    parts = [f'<text x="{(_LEFT + _RIGHT) / 2}" y="{_HEIGHT - 3}" text-anchor="middle">step</text>']
    for value, label in y.ticks.items():
        parts.append(f'<path class="grid" d="M{_LEFT},{y.pixel(value)}H{_RIGHT}"/>')
        parts.append(f'<text class="y" x="{_LEFT - 7}" y="{y.pixel(value)}" dy="4" text-anchor="end">{label}</text>')
    for value, label in x.ticks.items():
        parts.append(f'<path class="grid" d="M{x.pixel(value)},{_BOTTOM}v4"/>')
        parts.append(f'<text class="x" x="{x.pixel(value)}" y="{_BOTTOM + 17}" text-anchor="middle">{label}</text>')
    return "".join(parts)


def _draw(series: Series, x: Axis, y: Axis) -> str:
    buckets = thin(series.curve)
    parts = []
    for is_gap, group in groupby(buckets, key=lambda bucket: math.isnan(bucket.mean)):
        segment = list(group)
        if is_gap:
            continue
        if len(buckets) < len(series.curve):
            outline = [(b.step, b.high) for b in segment] + [(b.step, b.low) for b in reversed(segment)]
            parts.append(f'<polygon class="band" points="{_points(outline, x, y)}"/>')
        parts.append(f'<polyline class="line" points="{_points([(b.step, b.mean) for b in segment], x, y)}"/>')
        if len(buckets) <= _MAX_MARKERS or len(segment) == 1:
            parts += [
                f'<circle cx="{x.pixel(b.step)}" cy="{y.pixel(b.mean)}" r="{3 if series.is_eval else 2}">'
                f"<title>step {b.step:,.0f}: {b.mean:.6g}</title></circle>"
                for b in segment
            ]
    return f'<g class="{_classes(series)}">{"".join(parts)}</g>'


def _points(points: Sequence[tuple[float, float]], x: Axis, y: Axis) -> str:
    return " ".join(f"{x.pixel(step)},{y.pixel(value)}" for step, value in points)


def _legend_entry(series: Series) -> str:
    last = series.curve[-1][1]
    not_finite = sum(math.isnan(value) for _, value in series.curve)
    warning = f'<span class="warning">{not_finite:,} not finite</span>' if not_finite else ""
    return (
        f'<li class="{_classes(series)}"><i></i><span class="name">{escape(series.label)}</span>{warning}'
        f"<b>{'' if math.isnan(last) else format_number(last)}</b></li>"
    )


def _classes(series: Series) -> str:
    return f"{series.css_class} eval" if series.is_eval else series.css_class
