"""Compares answers with math-verify, in a child process that runs this file.

math-verify's own time limits work only on the main thread and cannot interrupt arithmetic in C, so an answer such
as 9^{9^{9^9}} would stall a run for good. The kernel ends the child instead, after a fixed amount of CPU time.
"""

import atexit
import json
import logging
import re
import signal
import subprocess
import sys
import threading

CPU_SECONDS_PER_ANSWER = 5.0

_NOT_A_BARE_FORMULA = re.compile(
    r"""
    [\n$] | \\[(\[]                            # several lines, or LaTeX delimiters
    | (?<![\\a-z{]) ([a-z]{3} | [a-z]{2}\ +\w)  # a word that is no LaTeX command
    | [a-z]:                                   # a label, as in "A: 72"
    """,
    re.VERBOSE | re.IGNORECASE,
)


class MathGrader:
    """Starts its child on first use. The child ends when its input closes, also if this process is killed."""

    def __init__(self) -> None:
        self._child: subprocess.Popen[str] | None = None
        self._lock = threading.Lock()
        atexit.register(self.close)

    def equal(self, solution: str, answer: str) -> bool:
        """Whether the last result in `answer` equals `solution`. One that takes too long to check does not."""
        with self._lock:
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
                return bool(json.loads(verdict))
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

    for line in sys.stdin:
        solution, answer, seconds = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, seconds)
        verdict = verify(read(solution), read(answer), timeout_seconds=None)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(bool(verdict)), file=verdicts, flush=True)


if __name__ == "__main__":
    _serve()
