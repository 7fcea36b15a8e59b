"""The `megatron` command. A subcommand's module is imported only when it runs, so help and errors are instant."""

import difflib
import importlib
import os
import signal
import sys

from swift_megatron.errors import ConfigError, SwiftMegatronError
from swift_megatron.version import __version__

# Each module has `main(argv) -> int`. The training commands share one, which gets the command's name first.
COMMANDS = {
    "sft": ("train", "Fine-tune on conversations or on prompts with answers."),
    "pt": ("train", "Continue pretraining on plain text."),
    "rlhf": ("train", "Train with DPO, KTO, ORPO, SimPO, CPO, GRPO or PPO, or train a reward model."),
    "check": ("check", "Show a training command's data, steps and memory, without loading weights."),
    "verify": ("verify", "Compare a training command's layout with one rank and with transformers."),
    "export": ("export", "Convert between Megatron and Hugging Face checkpoints, or merge LoRA."),
    "report": ("report", "Write one HTML page of curves for one or more runs."),
}


def main(argv: list[str] | None = None) -> int:
    try:
        return _dispatch(sys.argv[1:] if argv is None else argv)
    except SwiftMegatronError as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_code
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 128 + signal.SIGINT


def show(text: str) -> None:
    """Print a text that is long enough to be piped."""
    try:
        print(text, flush=True)
    except BrokenPipeError:
        # The reader, such as `head`, has seen enough. Python would try to flush again on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _dispatch(argv: list[str]) -> int:
    if not argv or argv[0] in ("-h", "--help"):
        show(_usage())
        return 0 if argv else 2
    if argv[0] == "--version":
        print(__version__)
        return 0
    if argv[0] not in COMMANDS:
        nearest = "".join(f" Did you mean {name}?" for name in difflib.get_close_matches(argv[0], COMMANDS, n=1))
        raise ConfigError(f"{argv[0]} is not a command.{nearest} Choose from {', '.join(COMMANDS)}.")
    module = COMMANDS[argv[0]][0]
    command = importlib.import_module(f"swift_megatron.cli.{module}")
    return int(command.main(argv if module == "train" else argv[1:]))


def _usage() -> str:
    commands = "\n".join(f"  {name:<8}{summary}" for name, (_, summary) in COMMANDS.items())
    return (
        "usage: megatron <command> [flags]\n\nPost-training of language models on Megatron-Core.\n\n"
        f"commands:\n{commands}\n\n`megatron <command> --help` lists a command's flags."
    )
