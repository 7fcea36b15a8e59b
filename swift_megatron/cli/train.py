"""`megatron pt`, `megatron sft` and `megatron rlhf`."""

import itertools
import os
import shutil
import sys

from swift_megatron.cli.command import read_training_command
from swift_megatron.cli.main import COMMANDS, RESTARTED, show
from swift_megatron.config import ParsedCommand
from swift_megatron.config.command_line.help import flag_sections, help_text
from swift_megatron.config.command_line.parsing import parse_arguments
from swift_megatron.config.peer_defaults import differing_defaults
from swift_megatron.config.tasks import SUPERVISED, TASKS
from swift_megatron.config.train_config import applies, needs_generation
from swift_megatron.config.wording import as_typed
from swift_megatron.cpu.allocator import allocator_environment
from swift_megatron.launch.cluster import Cluster, become_rank, is_one_of_several_tasks, is_rank, wants_torchrun
from swift_megatron.launch.launcher import launch
from swift_megatron.plugins.loader import load_plugins
from swift_megatron.reporting.startup import waiting_for


def main(argv: list[str]) -> int:
    """Run `<command> flags...`: in this process, or by starting ranks that each call this again."""
    if "--help" in argv or "-h" in argv:
        show(_help(argv))
        return 0
    command, arguments = read_training_command(argv)
    # Checking the flags may import the plugins, which is left to the processes that train.
    # So is a mistake under a scheduler, since one task alone could not end the others.
    early = "print_config" in arguments.flags or not (
        "external_plugins" in arguments.flags or is_one_of_several_tasks()
    )
    parsed = parse_arguments(command, arguments) if early else None
    if parsed and parsed.config.print_config:
        if wants_torchrun():
            Cluster.from_environment()
        show(_describe(parsed))
        return 0
    if wants_torchrun():
        return launch(__name__, argv)
    if sys.argv[1:] == argv and not is_rank() and allocator_environment().keys() - os.environ.keys():
        # glibc reads these only as a process starts. The launcher's ranks have them already.
        environment = os.environ | allocator_environment() | {RESTARTED: "1"}
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)
    become_rank()
    parsed = parsed or parse_arguments(command, arguments)
    waiting_for("Importing PyTorch")
    from swift_megatron.training.run import run_training

    run_training(parsed.config, parsed.notes)
    return 0


def _help(argv: list[str]) -> str:
    command = argv[0]
    tasks: tuple[str, ...] = (command,)
    closing = "NPROC_PER_NODE=<n> starts n ranks; add NNODES, NODE_RANK and MASTER_ADDR for several machines."
    words = [part for word in argv for part in word.split("=", 1)]
    if "--external_plugins" in words:
        after = words[words.index("--external_plugins") + 1 :]
        load_plugins(list(itertools.takewhile(lambda word: not word.startswith("-"), after)))
    if command == "rlhf":
        known = tuple(task for task in TASKS if task not in SUPERVISED)
        chosen = [value for flag, value in itertools.pairwise(words) if flag == "--rlhf_type"]
        tasks = tuple(task for task in known if task in chosen) or known
        closing += "\n`megatron rlhf --rlhf_type <type> --help` lists the flags of one type."
    return (
        f"usage: megatron {command} [flags.yaml] --model MODEL --dataset DATA [flags]\n\n{COMMANDS[command][1]}\n\n"
        f"{help_text(tasks, min(shutil.get_terminal_size().columns, 120))}\n\n{closing}"
    )


def _describe(parsed: ParsedCommand) -> str:
    config = parsed.config
    lines = []
    for title, flags in flag_sections().items():
        names = [name for name in flags if applies(name, config.task) and not needs_generation(name, config)]
        if names:
            lines += [f"{title}:", *(f"  {name:<40}{as_typed(getattr(config, name))}" for name in names), ""]
    lines.append("Flags given:")
    for resolution in parsed.resolutions:
        lines.append(
            f"  --{resolution.flag:<38}{resolution.outcome}{': ' if resolution.detail else ''}{resolution.detail}"
        )
    lines += [f"\nNote: {note}" for note in differing_defaults(config)]
    return "\n".join(line.rstrip() for line in lines)
