"""Finds the `megatron` commands in scripts and docs, and runs them."""

import os
import re
import subprocess
from pathlib import Path

from swift_megatron.cli.main import main

ROOT = Path(__file__).parents[2]
# A shell function shadows the real command and prints its ranks and words, so bash itself does the parsing.
_RECORDER = r"""
megatron() { printf '%s\0' "$((${NPROC_PER_NODE:-1} * ${NNODES:-1}))" "$@"; printf '\1'; }
vllm() { exec sleep 5 >/dev/null 2>&1; }
# No run has left a log to show, and this python3 may lack Pillow.
python3() { [[ $1 == */show_*.py || $1 == */vision/* ]] || command python3 "$@"; }
export -f megatron vllm python3
"""


def _recorded(code, *args, **environment):
    result = subprocess.run(
        ["bash", "-c", _RECORDER + code, "bash", *map(str, args)],
        cwd=ROOT,
        env={"PATH": os.environ["PATH"]} | {name: str(value) for name, value in environment.items()},
        capture_output=True,
        text=True,
        check=True,
    )
    calls = [call.split("\0")[:-1] for call in result.stdout.split("\1")[:-1]]
    return [(int(ranks), words) for ranks, *words in calls]


def script_commands(script, *args, **environment):
    """(ranks, words) of each command that a script runs."""
    return _recorded('bash "$@"', script, *args, **environment)


def page_commands(page):
    blocks = re.findall(r"^ *```(?:bash|sh|shell)?\n(.*?)^ *```", page.read_text(), re.MULTILINE | re.DOTALL)
    lines = [line.strip() for block in blocks for line in block.replace("\\\n", " ").splitlines()]
    return [call for line in lines if re.match(r"(\w+=\S+ +)*megatron ", line) for call in _recorded(line)]


def run_in_root(words):
    os.chdir(ROOT)
    return main(words)
