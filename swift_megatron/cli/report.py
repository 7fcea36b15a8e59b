"""`megatron report`: one HTML page for one or more runs."""

import argparse
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from swift_megatron.errors import UserError, printable
from swift_megatron.launch.schedulers import leaves_to_first_task
from swift_megatron.reporting.html.attention import findings
from swift_megatron.reporting.html.page import render_report
from swift_megatron.reporting.html.runs import Run, load_runs


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="megatron report",
        description="Write one self-contained HTML page with the results, curves and sampled completions of runs, "
        "and print what needs attention.",
    )
    parser.add_argument(
        "runs", nargs="+", type=Path, metavar="run", help="a run's folder, or an output folder of v<N>-... runs"
    )
    parser.add_argument("--output", type=Path, default=Path("report.html"), help="the page (default: report.html)")
    return parser


def main(argv: Sequence[str]) -> int:
    args = build_parser().parse_intermixed_args(argv)
    # A slip of the shell must not replace a log or a checkpoint file.
    if args.output.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--output {args.output} is not an HTML file. Give a name that ends in .html.")
    if leaves_to_first_task("report"):
        return 0
    runs = load_runs(args.runs)
    page = render_report(runs)
    try:
        args.output.parent.mkdir(parents=True, exist_ok=True)
        args.output.write_text(page, encoding="utf-8", errors="replace")
    except OSError as error:
        raise UserError(f"Could not write {args.output}: {error.strerror}. Give another --output.") from error
    for run in runs:
        _print_findings(run)
    print(f"Wrote {args.output} ({len(runs)} {'run' if len(runs) == 1 else 'runs'})")
    return 0


def _print_findings(run: Run) -> None:
    found = findings(run)
    flagged = [each for each in found if each.status == "flagged"]
    lines = [line for each in flagged for line in (f"  {each.title}. {each.evidence}", f"    {each.remedy}")]
    lines += [f"  Not checked: {each.title}. {each.evidence}" for each in found if each.status == "unchecked"]
    if found:
        count = Counter(each.status for each in found)
        print(f"{printable(run.name)}: {len(flagged)} flagged, {count['fine']} fine, {count['unchecked']} not checked")
    for line in lines:
        print(line.replace("`", ""))
