"""The names under which each of several `--val_dataset`s is logged. They follow from the flag's text alone."""

import re
from collections import Counter
from collections.abc import Sequence

_SUFFIX = re.compile(r"\.(jsonl|ndjson|json|csv|tsv|txt|parquet|arrow)$", re.IGNORECASE)
# Built-in keys start with these and an underscore, so such a key could be taken for a dataset's.
_STARTS_OF_KEYS = r"nll|value|jsd|sft|center(_rewards)?|teacher|mtp(_\d+)?|loss|eval|reward|frac|num|on"
_NAMED = re.compile(r"<eval_dataset:(.*)>", re.DOTALL)
_MOST_FOLDERS = 4


def dataset_names(specs: Sequence[str]) -> list[str]:
    """The shortest names that tell the datasets apart. A single one has a name only if a dict gave it that."""
    if len(specs) < 2 and not any(map(_NAMED.fullmatch, specs)):
        return []
    options = list(map(_ways_to_write, specs))
    names = [_first_apart(own, [other for other in options if other[0] == own[0]]) for own in options]
    counts, unique = Counter(names), list[str]()
    for number, name in enumerate(names, 1):
        name = f"{name}_{number}" if counts[name] > 1 else name
        while name in unique or _spells_keys(name, names):
            name += "_data"
        unique.append(name)
    return unique


def split_key(key: str, names: Sequence[str]) -> tuple[str, str]:
    """("math", "loss") for `math_loss`, and ("", key) for a pooled key. `key` has no `eval_`."""
    name = max((name for name in names if key.startswith(f"{name}_")), key=len, default="")
    return name, key.removeprefix(f"{name}_") if name else key


def _ways_to_write(spec: str) -> list[str]:
    """The stem with any subsets; then with more and more folders, with the suffix, and with `#N`."""
    spec = _word([named[1]]) if (named := _NAMED.fullmatch(spec)) else spec
    path, _, size = spec.rpartition("#") if re.search(r".#\d+$", spec) else (spec, "", "")
    path, _, subsets = re.sub(r"^\w+::", "", path).partition(":")
    *folders, file = [part for part in path.split("/") if part.strip(".~")] or ["data"]
    stem = _SUFFIX.sub("", file)
    within = [[*folders[-depth:], stem, subsets] for depth in range(1, _MOST_FOLDERS + 1)]
    return list(map(_word, [[stem, subsets], *within, [file, subsets], [stem, subsets, size]]))


def _first_apart(own: list[str], alike: Sequence[list[str]]) -> str:
    """The first way of writing that sets a dataset apart from as many of those with its stem as any does."""
    return min(enumerate(own), key=lambda way: sum(other[way[0]] == way[1] for other in alike))[1]


def _word(parts: Sequence[str]) -> str:
    return re.sub(r"[^\w.-]+", "_", "_".join(filter(None, parts))).strip("_.") or "data"


def _spells_keys(name: str, names: Sequence[str]) -> bool:
    starts = "".join(f"|{re.escape(other)}_" for other in names)
    return bool(re.fullmatch(f"({starts})({_STARTS_OF_KEYS})", name))
