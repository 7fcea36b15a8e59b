"""`megatron verify`: a training command's layout against one rank and against transformers."""

import os
import tempfile

from swift_megatron.cli.command import parse_training_command
from swift_megatron.cli.options import OptionParser, positive
from swift_megatron.errors import ConfigError
from swift_megatron.launch.cluster import become_rank, wants_torchrun
from swift_megatron.launch.launcher import launch
from swift_megatron.reporting.startup import waiting_for


def build_parser() -> OptionParser:
    parser = OptionParser("verify")
    add = parser.add_argument
    add("--verify_steps", type=positive(int, 100), default=3, metavar="N", help="steps to compare (default: 3)")
    add("--verify_layers", type=positive(int, 10**4), metavar="N", help="cut every model to its first N layers")
    add("--verify_slack", type=positive(float, 10**4), default=1.0, metavar="X", help="multiply the limits by X")
    return parser


def main(argv: list[str]) -> int:
    options, command = build_parser().parse_known_args(argv)
    parsed = parse_training_command(command)
    if parsed.config.print_config:
        raise ConfigError("--print_config runs nothing, so there is nothing to verify. Remove it.")
    if wants_torchrun():
        # Ranks that are killed cannot delete their recordings, which are several times the model's size.
        with tempfile.TemporaryDirectory(prefix="swift-megatron-") as folder:
            os.environ["TMPDIR"] = folder
            return launch(__name__, argv)
    become_rank()
    waiting_for("Importing PyTorch")
    from swift_megatron.reporting.terminal import Terminal, report_console
    from swift_megatron.verify.run import verify

    verdict = verify(
        parsed.config,
        steps=options.verify_steps,
        layers=options.verify_layers,
        slack=options.verify_slack,
        say=Terminal().say,
    )
    if verdict is None:
        return 0
    verdict.show(report_console())
    return 0 if verdict.passed else 1
