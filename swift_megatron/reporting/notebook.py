"""A progress bar for a Jupyter kernel. It is plain HTML that is updated in place, so it needs no widgets."""

import html
import time

from IPython.display import display

_SECONDS_BETWEEN_UPDATES = 0.25


class NotebookBar:
    def __init__(self, total_steps: int, first_step: int) -> None:
        self._total_steps, self._step, self._figures, self._time = total_steps, first_step, "", ""
        self._handle = display(self._content(), raw=True, display_id=True)
        self._shown = time.monotonic()

    def update(self, step: int, time_left: str, figures: str | None = None) -> None:
        self._step, self._time, self._figures = step, time_left, figures or self._figures
        if time.monotonic() - self._shown >= _SECONDS_BETWEEN_UPDATES:
            self._show()

    def close(self, time_taken: str) -> None:
        self._time = time_taken
        self._show()

    def _show(self) -> None:
        self._handle.update(self._content(), raw=True)
        self._shown = time.monotonic()

    def _content(self) -> dict[str, str]:
        text = "  ".join(filter(None, [f"{self._step}/{self._total_steps}", self._figures, self._time]))
        bar = f'<progress value="{self._step}" max="{self._total_steps}" style="width:20em;vertical-align:middle">'
        label = f'<span style="white-space:pre-wrap">{html.escape(text)}</span>'
        return {"text/plain": text, "text/html": f"<div>{bar}</progress> {label}</div>"}
