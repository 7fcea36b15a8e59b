"""`megatron report`: one HTML page for one or more runs."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from swift_megatron.errors import UserError
from swift_megatron.reporting.html.page import render_report
from swift_megatron.reporting.html.runs import load_runs


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="megatron report",
        description="Write one self-contained HTML page with the curves, flags and sampled completions of runs.",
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
    runs = load_runs(args.runs)
    page = render_report(runs)
    try:
        args.output.parent.mkdir(parents=True, exist_ok=True)
        args.output.write_text(page, encoding="utf-8", errors="replace")
    except OSError as error:
        raise UserError(f"Could not write {args.output}: {error.strerror}. Give another --output.") from error
    print(f"Wrote {args.output} ({len(runs)} {'run' if len(runs) == 1 else 'runs'})")
    return 0
