"""Compares answers with math-verify, in a child process that runs this file.

math-verify's own time limits work only on the main thread and cannot interrupt arithmetic in C, so an answer such
as 9^{9^{9^9}} would stall a run for good. The kernel ends the child instead, after a fixed amount of CPU time.
"""

import atexit
import contextlib
import json
import logging
import math
import re
import signal
import subprocess
import sys
import threading
from decimal import Decimal
from typing import Any

CPU_SECONDS_PER_ANSWER = 5.0

_NOT_A_BARE_FORMULA = re.compile(
    r"""
    [\n$] | \\[(\[]                            # several lines, or LaTeX delimiters
    | (?<![\\a-z{]) ([a-z]{3} | [a-z]{2}\ +\w)  # a word that is no LaTeX command
    | [a-z]:                                   # a label, as in "A: 72"
    """,
    re.VERBOSE | re.IGNORECASE,
)
_SCIENTIFIC = re.compile(r"(?<![\w.])(?:\d+\.?\d*|\.\d+)[eE][+-]?\d{1,3}(?![\w^]|\.\d)")
# As a product of floats, 6.02 \times 10^{23} misses its integer by millions.
_TIMES_TEN = re.compile(r"(?<![\w.^/])(\d+\.\d+) *\\(?:times|cdot) *10\^(?:\{(\d{1,3})\}|(\d)(?!\d))")
_EULER = re.compile(r"(?<![a-zA-Z\\])e(?![a-zA-Z])")
# math-verify compares floats to 6 decimals, which would make all small numbers equal.
_DECIMALS, _SIGNIFICANT_DIGITS = 6, 4


class MathGrader:
    """Starts its child on first use. The child ends when its input closes, also if this process is killed."""

    def __init__(self) -> None:
        self._child: subprocess.Popen[str] | None = None
        self._lock = threading.Lock()
        atexit.register(self.close)

    def equal(self, solution: str, answer: str) -> bool | None:
        """Whether the last result in `answer` equals `solution`. One that takes too long to check does not.

        None when either side holds nothing that math-verify can read.
        """
        with self._lock:
            try:
                return self._ask(solution, answer)
            except BaseException:
                # An unread verdict would be taken for the next answer's.
                self.close()
                raise

    def _ask(self, solution: str, answer: str) -> bool | None:
        if self._child is None:
            # In its own session, the child outlives the Ctrl-C after which the run finishes its step.
            self._child = subprocess.Popen(
                [sys.executable, "-P", __file__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                start_new_session=True,
            )
        assert self._child.stdin is not None and self._child.stdout is not None
        print(json.dumps([solution, answer, CPU_SECONDS_PER_ANSWER]), file=self._child.stdin, flush=True)
        if verdict := self._child.stdout.readline():
            return json.loads(verdict)
        status = self._child.wait()
        self.close()
        if status != -signal.SIGPROF:
            raise RuntimeError(f"the math-verify process ended with status {status}")
        return False

    def close(self) -> None:
        if self._child is not None:
            self._child.kill()
            self._child.communicate()
            self._child = None


def _serve() -> None:
    # Slurm signals every process of a job, and the run still has a step to finish.
    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
    verdicts, sys.stdout = sys.stdout, sys.stderr
    from math_verify import LatexExtractionConfig, parse, verify

    # It warns that its own time limits are off.
    logging.getLogger("math_verify").setLevel(logging.ERROR)

    def read(text: str) -> list[object]:
        # math-verify finds LaTeX only between delimiters: of a bare "2\sqrt{3}" it would read the 2.
        if not _NOT_A_BARE_FORMULA.search(text):
            formula = parse(f"${text.rstrip('.')}$", [LatexExtractionConfig()], "no_fallback", parsing_timeout=None)
            if formula:
                return list(formula)
        return list(parse(text, parsing_timeout=None))

    def compare(solution: str, answer: str) -> bool | None:
        gold, given = read(solution), read(answer)
        if not gold or not given:
            return None
        return bool(verify(gold, given, float_rounding=_decimals([gold[0], given[0]]), timeout_seconds=None))

    for line in sys.stdin:
        solution, answer, seconds = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, seconds)
        spelt_out = [_SCIENTIFIC.sub(lambda number: f"{Decimal(number[0]):f}", text) for text in (solution, answer)]
        verdict = compare(*spelt_out)
        # 2e-1 may also be twice Euler's number, less one.
        if not verdict and spelt_out != [solution, answer] and _EULER.search(solution) and _EULER.search(answer):
            verdict = compare(solution, answer)
        exact = [_TIMES_TEN.sub(lambda n: f"{Decimal(f'{n[1]}e{n[2] or n[3]}'):f}", text) for text in spelt_out]
        if not verdict and exact != spelt_out:
            verdict = compare(*exact) or verdict
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(verdict), file=verdicts, flush=True)


def _decimals(results: list[Any]) -> int:
    """Enough of them to tell the smallest number among `results` from its neighbours."""
    decimals = _DECIMALS
    for result in results:
        with contextlib.suppress(TypeError, ValueError, ArithmeticError):
            if getattr(result, "is_number", False):
                decimals = max(decimals, _SIGNIFICANT_DIGITS - 1 - math.floor(math.log10(abs(float(result)))))
    return decimals


if __name__ == "__main__":
    _serve()
