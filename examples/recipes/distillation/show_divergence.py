"""Prints the first and the last held-out divergence of the newest run in the given folder."""

import json
import math
import sys
from pathlib import Path


def main(folder: Path) -> None:
    log = max(folder.rglob("logging.jsonl"), key=lambda path: path.stat().st_mtime)
    lines = [line for line in map(json.loads, log.read_text().splitlines()) if "eval_jsd_loss_stderr" in line]
    before, after = lines[0], lines[-1]
    print("Held-out divergence from the teacher, in nats per token, with its standard error:")
    for line in (before, after):
        print(f"  step {line['step']:>3}: {line['eval_jsd_loss']:.3f} +- {line['eval_jsd_loss_stderr']:.3f}")
    fall = before["eval_jsd_loss"] - after["eval_jsd_loss"]
    error = math.hypot(before["eval_jsd_loss_stderr"], after["eval_jsd_loss_stderr"])
    print(f"  It fell by {fall:.3f}, which is {fall / error:.1f} standard errors of the difference.")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
