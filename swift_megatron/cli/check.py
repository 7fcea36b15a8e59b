"""`megatron check`: a training command's data, steps and memory, without weights."""

import atexit
import gc
import importlib
import math
import os
import subprocess
import sys

from swift_megatron.cli.command import parse_training_command
from swift_megatron.cli.options import OptionParser, positive
from swift_megatron.config import TrainConfig
from swift_megatron.errors import ConfigError
from swift_megatron.launch.cluster import Cluster, wants_torchrun
from swift_megatron.launch.schedulers import leaves_to_first_task
from swift_megatron.reporting.startup import waiting_for
from swift_megatron.utils.system import may_have_gpu

_CALL_SECONDS = 30.0
_WITH_TORCH = "import sys, torch; from swift_megatron.cli.main import main; sys.exit(main())"


def build_parser() -> OptionParser:
    parser = OptionParser("check")
    ranks = "ranks to plan for (default: NPROC_PER_NODE x NNODES, or else the fewest that the layout needs)"
    parser.add_argument("--gpus", type=positive(int, 2**16), metavar="N", help=ranks)
    size = "each GPU's memory, to list the layouts that fit (default: this machine's GPU, or else plan for its CPU)"
    parser.add_argument("--gpu_memory", type=positive(float, 2**16), metavar="GIB", help=size)
    turn = (
        'the next turn of the scripted episode: text, or a call as {"name": ..., "arguments": {...}}; may be repeated'
    )
    parser.add_argument("--turn", action="append", default=[], metavar="TEXT", help=turn)
    wait = f"seconds that each call of your code may take in the scripted episode (default: {_CALL_SECONDS:g})"
    parser.add_argument("--call_timeout", type=positive(float, 10**5), metavar="SECONDS", help=wait)
    skip = "do not play the scripted episode, which calls your tools, environment or agent"
    parser.add_argument("--no_episode", action="store_true", help=skip)
    return parser


def main(argv: list[str]) -> int:
    options, command = build_parser().parse_known_args(argv)
    if leaves_to_first_task("check"):
        return 0
    parsed = parse_training_command(command, needs_dataset=False)
    config = parsed.config
    if config.print_config:
        raise ConfigError("--print_config belongs to the training command itself. Remove it, or leave out `check`.")
    plays = config.plays_episodes and bool(config.dataset) and not options.no_episode
    if (options.turn or options.call_timeout) and not plays:
        raise ConfigError(
            f"{'--turn' if options.turn else '--call_timeout'} is for the scripted episode, which needs --dataset, "
            "one of --tools, --environment_factory, --multi_turn_scheduler, --gym_env and --agent, and no "
            "--no_episode. Remove it."
        )
    world = options.gpus or (Cluster.from_environment().world_size if wants_torchrun() else _fewest_ranks(config))

    # Imports are most of the wait, and collecting garbage among their objects a sixth of that.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    waiting_for("Importing transformers")
    gpu_gib = options.gpu_memory or _own_gpu_gib()
    runs_users_code = config.external_plugins or config.trust_remote_code or (config.plays_episodes and config.dataset)
    torchless = not (runs_users_code or "torch" in sys.modules)
    if torchless:
        _import_transformers_without_torch()

    from swift_megatron.check.display import Display
    from swift_megatron.check.episode_display import EpisodeDisplay
    from swift_megatron.check.fitting import fitting_layouts
    from swift_megatron.check.memory_display import MemoryDisplay
    from swift_megatron.check.plan import Plan
    from swift_megatron.reporting.terminal import report_console

    waiting_for(f"Reading {config.model}" + f" and tokenising {', '.join(config.dataset)}" * bool(config.dataset))
    try:
        plan = Plan.of(config, world, on_gpu=bool(gpu_gib or options.gpus), gpu_gib=gpu_gib)
    except Exception as error:
        missed_import = isinstance(error, ImportError) or isinstance(error.__context__, ImportError)
        if not (torchless and (missed_import or "torch" in sys.modules)):
            raise
        # Hosted types and converted tensors need transformers' models, which it now hides for the life of the process.
        return subprocess.call([sys.executable, "-c", _WITH_TORCH, "check", *argv])
    display = Display(plan, report_console())
    display.model(parsed.notes)
    if not config.dataset:
        display.no_data()
    elif plays:
        display.data()
        episode, seconds = EpisodeDisplay(plan, display.console), options.call_timeout or _CALL_SECONDS
        episode.announce(seconds)
        episode.episode(plan.rehearse(options.turn, seconds))
    else:
        display.data()
        display.sample()
    display.steps()
    memory = MemoryDisplay(plan, display.console)
    if not isinstance(plan.layout, ConfigError):
        memory.stages(plan.layout)
    if gpu_gib is not None:
        memory.fits(fitting_layouts(plan.config, plan.memory, world), world)
    if isinstance(plan.layout, ConfigError):
        raise plan.layout
    return 0


def _own_gpu_gib() -> float | None:
    if not may_have_gpu():
        return None
    import torch

    return torch.cuda.get_device_properties(0).total_memory / 2**30 if torch.cuda.is_available() else None


def _import_transformers_without_torch() -> None:
    """Configs and tokenizers need no torch, whose import takes seconds. Users' own code might."""
    os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"
    sys.modules["torch"] = None  # type: ignore[assignment]
    importlib.import_module("transformers")
    del sys.modules["torch"]


def _fewest_ranks(config: TrainConfig) -> int:
    dense = config.tensor_model_parallel_size * config.context_parallel_size
    experts = config.expert_model_parallel_size * config.expert_tensor_parallel_size
    return config.pipeline_model_parallel_size * math.lcm(dense, experts)
