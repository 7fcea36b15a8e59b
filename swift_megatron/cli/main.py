"""The `megatron` command. A subcommand's module is imported only when it runs, so help and errors are instant."""

import contextlib
import difflib
import importlib
import os
import signal
import sys
import threading
import traceback

from swift_megatron.cpu.allocator import claim_process
from swift_megatron.errors import ConfigError, SwiftMegatronError, printable
from swift_megatron.reporting.startup import waiting_for
from swift_megatron.reporting.streams import lasting_output
from swift_megatron.version import __version__

# Set for a process that replaces itself, so that it does not introduce itself twice.
RESTARTED = "SWIFT_MEGATRON_RESTARTED"
# How long a failed command waits for threads that a reward has left behind.
_EXIT_SECONDS = 10.0

# Each module has `main(argv) -> int`. The training commands share one, which gets the command's name first.
COMMANDS = {
    "sft": ("train", "Fine-tune on conversations or on prompts with completions."),
    "pt": ("train", "Continue pretraining on plain text."),
    "rlhf": ("train", "Train with DPO, KTO, ORPO, SimPO, CPO, GRPO, PPO or GKD, or train a reward model."),
    "eval": ("eval", "Evaluate a model, an adapter or a checkpoint: its rewards and pass@k, or its loss."),
    "infer": ("infer", "Chat with a model, an adapter or a checkpoint."),
    "check": ("check", "Show a training command's data, steps and memory, without loading weights."),
    "verify": ("verify", "Compare a training command's layout with one rank and with transformers."),
    "models": ("models", "Try which of transformers' model types train here, each on a small copy."),
    "export": ("export", "Convert between Megatron and Hugging Face checkpoints, or merge LoRA."),
    "report": ("report", "Write one HTML page of curves for one or more runs."),
}


def main(argv: list[str] | None = None) -> int:
    """Without `argv`, the process is the command's own."""
    if argv is None:
        claim_process()
    with lasting_output():
        try:
            return _dispatch(sys.argv[1:] if argv is None else argv)
        except SwiftMegatronError as error:
            message, status = f"error: {error}", error.exit_code
        except KeyboardInterrupt:
            message, status = "Interrupted.", 128 + signal.SIGINT
        except Exception:
            if argv is not None:
                raise
            message, status = printable(traceback.format_exc().rstrip()), 1
        print(message, file=sys.stderr)
    if argv is None:
        last_resort = threading.Timer(_EXIT_SECONDS, os._exit, [status])
        last_resort.daemon = True
        last_resort.start()
    return status


def show(text: str) -> None:
    print(printable(text), flush=True)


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
    prints_only = any(word.partition("=")[0] in ("-h", "--help", "--print_config", "--print-config") for word in argv)
    if not os.environ.pop(RESTARTED, None) and not prints_only and module != "report":
        # A chat keeps standard output for its replies.
        with contextlib.redirect_stdout(sys.stderr if module == "infer" else sys.stdout):
            waiting_for(f"swift_megatron {__version__}: starting {argv[0]}")
    command = importlib.import_module(f"swift_megatron.cli.{module}")
    return int(command.main(argv if module == "train" else argv[1:]))


def _usage() -> str:
    commands = "\n".join(f"  {name:<8}{summary}" for name, (_, summary) in COMMANDS.items())
    return (
        "usage: megatron <command> [flags]\n\nPost-training of language models on Megatron-Core.\n\n"
        f"commands:\n{commands}\n\n`megatron <command> --help` lists a command's flags."
    )
