"""Which chart goes into which section of the page."""

import re
from collections.abc import Iterable, Sequence
from html import escape

from swift_megatron.reporting.html.charts import Series, render_chart
from swift_megatron.reporting.html.markup import colour
from swift_megatron.reporting.html.runs import Curve, Run

# What the opening sections have left. A key goes to the first pattern that matches it.
LATER_SECTIONS = {
    "Sampling": ("entropy/entropy_mean", "frac_reward_.*", "completions/clipped_ratio", "completions/.*", "entropy/.*"),
    "Episodes": ("num_turns", "tools/.*", "episodes/.*"),
    "Training": ("loss", "acc", "mae", "grad_norm", "learning_rate", "kl", ".*_loss", "loss_.*", "critic/.*"),
    "Reward details": ("reward", "rewards/.*", "reward_.*"),
    "Rollout mismatch": ("rollout_correction/(kl|k3_kl)", "rollout_correction/.*"),
    "Throughput": (
        "tokens_per_second",
        "tokens_saved",
        "step_time",
        r"memory\(GiB\)",
        "(?i).*(mfu|flop).*",
        "time/.*",
        ".*_time(/.*)?",
    ),
    "Other metrics": ("(?s).*",),
}
# The same numbers as step_time.
_DUPLICATE_KEY = "train_speed(s/it)"

# A caption and its curves.
Chart = tuple[str, list[Series]]


class Charts:
    """Hands out each key's chart once, to the first section that asks for it."""

    def __init__(self, runs: Sequence[Run]) -> None:
        self._runs = runs
        # A lone evaluation is a point, which a table shows better.
        charted = runs if any(run.has_trained for run in runs) else []
        self._keys = sorted({key.removeprefix("eval_") for run in charted for key in run.curves} - {_DUPLICATE_KEY})
        self._keys = [key for key in self._keys if not self._repeats_reward(key)]
        self._dataset_keys = sorted({key for run in charted for own in run.dataset_curves.values() for key in own})

    def take(self, patterns: Iterable[str]) -> list[Chart]:
        return [(key, self._series(key)) for key in _take(self._keys, patterns)]

    def take_of_datasets(self, patterns: Iterable[str]) -> list[Chart]:
        """One run's datasets share a chart. Several runs share a chart for each dataset."""
        keys, runs = _take(self._dataset_keys, patterns), self._runs
        names = list(dict.fromkeys(name for run in runs for name in run.dataset_curves))
        charts: list[Chart] = []
        for key in keys:
            if len(runs) > 1:
                for name in names:
                    own = ((run.name, n, run.dataset_curves.get(name, {}).get(key)) for n, run in enumerate(runs))
                    charts.append((f"{name}: {key}", _evaluated(own)))
                continue
            each = [(name, n, runs[0].dataset_curves[name].get(key)) for n, name in enumerate(names, 1)]
            charts.append((f"{key} by dataset", _evaluated([("all", 0, runs[0].curves.get(f"eval_{key}")), *each])))
        return charts

    def _repeats_reward(self, key: str) -> bool:
        return key.startswith("rewards/") and all(
            run.curves.get(prefix + key) == run.curves.get(f"{prefix}reward")
            for run in self._runs
            for prefix in ("", "eval_")
        )

    def _series(self, key: str) -> list[Series]:
        series = []
        for index, run in enumerate(self._runs):
            for logged, is_eval in ((key, False), (f"eval_{key}", True)):
                if logged in run.curves:
                    labels = (run.name, f"{run.name} (eval)") if len(self._runs) > 1 else ("train", "eval")
                    series.append(Series(labels[is_eval], colour(index), run.curves[logged], is_eval))
        return series


def render_charts(charts: Sequence[Chart]) -> str:
    """Those that are 0 throughout are only named."""
    drawn, zeros = [], []
    for caption, series in charts:
        if any(value != 0 for one in series for _, value in one.curve):
            drawn.append(render_chart(caption, series))
        elif series:
            zeros.append(f"<code>{escape(caption)}</code>")
    grid = f'<div class="charts">{"".join(drawn)}</div>' if drawn else ""
    return grid + (f'<p class="zeros">Always 0, so not drawn: {", ".join(zeros)}.</p>' if zeros else "")


def _evaluated(curves: Iterable[tuple[str, int, Curve | None]]) -> list[Series]:
    """From a label, the index of a colour and a curve, if it was logged."""
    return [Series(label, colour(index), curve, True) for label, index, curve in curves if curve]


def _take(keys: list[str], patterns: Iterable[str]) -> list[str]:
    """Removes them from `keys`."""
    taken = list(dict.fromkeys(key for pattern in patterns for key in keys if re.fullmatch(pattern, key)))
    keys[:] = [key for key in keys if key not in taken]
    return taken
