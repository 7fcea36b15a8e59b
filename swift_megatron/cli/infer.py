"""`megatron infer`: chat with a model."""

import os

from swift_megatron.cli.command import read_flags
from swift_megatron.cli.main import COMMANDS, show
from swift_megatron.inference.chat_flags import CHAT_FLAGS, ChatCommand
from swift_megatron.inference.relay import LentScreen, lend_screen
from swift_megatron.inference.screen import LocalScreen, Screen
from swift_megatron.launch.cluster import become_rank, wants_torchrun
from swift_megatron.launch.launcher import launch
from swift_megatron.reporting.startup import waiting_for


def main(argv: list[str]) -> int:
    if "--help" in argv or "-h" in argv:
        show(
            f"usage: megatron infer [flags.yaml] --model MODEL [flags]\n\n{COMMANDS['infer'][1]} Each line of standard "
            f"input is a message.\n\n{CHAT_FLAGS.help()}\n\nNPROC_PER_NODE=<n> starts n ranks."
        )
        return 0
    local = LocalScreen()
    with local.in_use():
        command = ChatCommand.parse(read_flags(argv))
        if wants_torchrun():
            return lend_screen(local, lambda: launch(__name__, argv))
        become_rank()
        screen: Screen | None = None
        if int(os.environ.get("RANK", 0)) == 0 or int(os.environ.get("WORLD_SIZE", 1)) == 1:
            screen = LentScreen.find() or local
        waiting_for("Importing PyTorch")
        from swift_megatron.inference.chat import run_chat

        run_chat(command, screen)
    return 0
