"""`megatron eval`: training's evaluation, of any model or checkpoint."""

from swift_megatron.cli.command import read_flags
from swift_megatron.cli.main import COMMANDS, show
from swift_megatron.inference.eval_flags import EVAL_FLAGS, EvalCommand
from swift_megatron.launch.cluster import become_rank, wants_torchrun
from swift_megatron.launch.launcher import launch
from swift_megatron.reporting.startup import waiting_for

_USAGE = """\
usage: megatron eval [flags.yaml] --model MODEL --val_dataset DATA [--reward_funcs NAME ...] [flags]
       megatron eval RUN/args.json [flags]"""
_CLOSING = """\
With a reward it samples completions and scores them; without one it computes the loss of the rows' answers. A run's
args.json repeats that run's evaluation, on its newest checkpoint or on --model. NPROC_PER_NODE=<n> starts n ranks."""


def main(argv: list[str]) -> int:
    if "--help" in argv or "-h" in argv:
        show(f"{_USAGE}\n\n{COMMANDS['eval'][1]}\n\n{EVAL_FLAGS.help()}\n\n{_CLOSING}")
        return 0
    arguments = read_flags(argv)
    if wants_torchrun():
        # Checking the flags may import the plugins, which is left to the ranks.
        if "external_plugins" not in arguments.flags:
            EvalCommand.parse(argv, arguments)
        return launch(__name__, argv)
    become_rank()
    command = EvalCommand.parse(argv, arguments)
    waiting_for("Importing PyTorch")
    from swift_megatron.inference.eval_run import run_evaluation

    run_evaluation(command)
    return 0
