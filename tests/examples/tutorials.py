"""Follows a tutorial as a reader does: in one folder, block after block, with the real `megatron` command.

`python -m tests.examples.tutorials <page> <empty folder>` prints what each block gives on the page's own model.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

from tests.examples.commands import ROOT

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_INTERPRETERS = {"bash": ["bash", "-euo", "pipefail", "-c"], "python": [sys.executable, "-c"]}


def code_blocks(page):
    """(language, code) of all but the quoted output and the installation."""
    blocks = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    return [(language, code) for language, code in blocks if language != "text" and not code.startswith("make install")]


def follow(page, folder, model=MODEL):
    """Yields each block that ran, with its result. A block that opens with `# <name>.py` is saved under that name."""
    (folder / "examples").symlink_to(ROOT / "examples")
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": str(ROOT),
        "CUDA_VISIBLE_DEVICES": "",
    }
    for language, code in code_blocks(page):
        code = code.replace(MODEL, str(model))
        if named := re.match(r"# (\w+\.py)\n", code):
            (folder / named[1]).write_text(code)
        else:
            command = [*_INTERPRETERS[language], code]
            yield code, subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


if __name__ == "__main__":
    for code, result in follow(Path(sys.argv[1]), Path(sys.argv[2])):
        print(f"{code}\n{result.stderr}{result.stdout}[exit {result.returncode}]\n", flush=True)
