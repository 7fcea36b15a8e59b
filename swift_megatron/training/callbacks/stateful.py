"""Saves and restores the callbacks that are transformers' `ExportableState`."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from transformers.trainer_callback import ExportableState


class StatefulCallbacks:
    """Restores into the user's own objects, and lets arguments that they changed for the resumed run apply."""

    def __init__(self, callbacks: Sequence[Any]) -> None:
        self.by_name: dict[str, Any] = {}
        seen: Counter[str] = Counter()
        for callback in callbacks:
            if isinstance(callback, ExportableState):
                name = type(callback).__name__
                self.by_name[f"{name}/{seen[name]}"] = callback
                seen[name] += 1
        self._given = {id(callback): _state(callback).get("args", {}) for callback in self.by_name.values()}

    def export(self, callback: Any) -> dict[str, Any]:
        if not isinstance(callback, ExportableState):
            return {}
        state, given = _state(callback), self._given[id(callback)]
        # An argument that has changed during the run is state too.
        changed = {name: value for name, value in state.get("args", {}).items() if value != given.get(name)}
        return {"state": state, "attributes": changed | state.get("attributes", {})}

    def restore(self, callback: Any, saved: Mapping[str, Any]) -> None:
        if getattr(callback.from_state, "__func__", None) is not vars(ExportableState)["from_state"].__func__:
            vars(callback).update(vars(callback.from_state(saved["state"])))
            return
        for name, value in saved["attributes"].items():
            setattr(callback, name, value)


def _state(callback: ExportableState) -> dict[str, Any]:
    return dict(json.loads(json.dumps(callback.state())))
