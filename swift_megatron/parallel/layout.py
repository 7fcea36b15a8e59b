"""The sizes of the parallel dimensions. Plain arithmetic: no process groups."""

import math
from collections import Counter
from dataclasses import dataclass

from swift_megatron.config import TrainConfig
from swift_megatron.errors import ConfigError
from swift_megatron.parallel.pipeline_layout import listed_layers

# The flags that undo any choice of where the pipeline is cut.
EVEN_STAGES = {
    "virtual_pipeline_model_parallel_size": None,
    "decoder_first_pipeline_num_layers": None,
    "decoder_last_pipeline_num_layers": None,
    "pipeline_model_parallel_layout": None,
    "account_for_embedding_in_pipeline_split": False,
    "account_for_loss_in_pipeline_split": False,
}


def divisors(number: int) -> list[int]:
    return [size for size in range(1, number + 1) if number % size == 0]


def listed(sizes: list[int]) -> str:
    return ", ".join(map(str, sizes))


@dataclass(frozen=True)
class Layout:
    world: int = 1
    tp: int = 1
    pp: int = 1
    vpp: int = 1
    cp: int = 1
    ep: int = 1
    etp: int = 1
    sequence_parallel: bool = False
    first_stage_layers: int | None = None
    last_stage_layers: int | None = None
    fp8_rows: int = 1
    cp_comm_type: str = "all_gather"
    listed_layers: tuple[int, ...] | None = None
    embedding_as_layer: bool = False
    loss_as_layer: bool = False

    @classmethod
    def of(cls, config: TrainConfig, world: int) -> "Layout":
        """The layout that the flags ask for on `world` ranks, checked against the ranks and the batch."""
        counts, pp = listed_layers(config), config.pipeline_model_parallel_size
        layout = cls(
            world=world,
            tp=config.tensor_model_parallel_size,
            pp=pp,
            vpp=len(counts) // pp if counts else config.virtual_pipeline_model_parallel_size or 1,
            cp=config.context_parallel_size,
            ep=config.expert_model_parallel_size,
            etp=config.expert_tensor_parallel_size,
            sequence_parallel=config.sequence_parallel,
            first_stage_layers=config.decoder_first_pipeline_num_layers,
            last_stage_layers=config.decoder_last_pipeline_num_layers,
            fp8_rows={"mxfp8": 32, "blockwise": 128}.get(config.fp8_recipe, 16) if config.fp8_format else 1,
            cp_comm_type="a2a" if config.cp_comm_type == "a2a" and config.context_parallel_size > 1 else "all_gather",
            listed_layers=counts,
            embedding_as_layer=config.account_for_embedding_in_pipeline_split,
            loss_as_layer=config.account_for_loss_in_pipeline_split,
        )
        layout._check_ranks(tensor_model=layout.tp, pipeline_model=layout.pp, context=layout.cp)
        layout._check_ranks(expert_tensor=layout.etp, expert_model=layout.ep, pipeline_model=layout.pp)
        layout._check_batch(config)
        return layout

    @property
    def dp(self) -> int:
        return self.world // (self.tp * self.pp * self.cp)

    @property
    def forward_multiple(self) -> int:
        """The tokens of a forward pass must be a multiple of this: SP cuts them, and FP8 kernels take whole blocks."""
        return (self.tp if self.sequence_parallel else 1) * self.fp8_rows

    @property
    def token_multiple(self) -> int:
        """A pack's length must be a multiple of this, because CP first cuts it in two chunks a rank."""
        return (2 * self.cp if self.cp > 1 else 1) * self.forward_multiple

    @property
    def micro_batch_multiple(self) -> int:
        """The interleaved schedule takes micro-batches in groups of one per stage."""
        return self.pp if self.vpp > 1 else 1

    @property
    def fewest_micro_batches(self) -> int:
        """With one group to train, early interleaved stages skip the steady state, and later ones wait forever."""
        return 2 * self.pp if self.vpp > 1 else 1

    def chunk_layers(self, layers: int) -> list[int]:
        """Layers in each model chunk, in the order that a token meets them: chunk k runs on stage k % pp.

        A chunk may have none. A model of another depth than `listed_layers` is cut in the same proportions.
        """
        if self.listed_layers:
            return _in_proportion(layers, self.listed_layers)
        places = layers + self.embedding_as_layer + self.loss_as_layer
        fixed = {0: self.first_stage_layers, self.pp - 1: self.last_stage_layers}
        stages = {stage: count for stage, count in fixed.items() if count is not None}
        free = [stage for stage in range(self.pp) if stage not in stages]
        left = places - sum(stages.values())
        stages |= dict(zip(free, _spread(left, len(free)), strict=True))
        if min(stages.values()) < self.vpp or sum(stages.values()) != places:
            flags = {
                "pipeline_model_parallel_size": self.pp,
                "virtual_pipeline_model_parallel_size": self.vpp if self.vpp > 1 else None,
                "decoder_first_pipeline_num_layers": self.first_stage_layers,
                "decoder_last_pipeline_num_layers": self.last_stage_layers,
            }
            given = " with ".join(f"--{flag} {value}" for flag, value in flags.items() if value is not None)
            raise ConfigError(
                f"{given} cannot hold the model's {layers} layers: the stages must add up to {places}, with at least "
                f"{self.vpp} in each. Use at most {max(1, places // self.vpp)} stages, or let them share the layers."
            )
        counts = [_spread(stages[stage], self.vpp)[chunk] for chunk in range(self.vpp) for stage in range(self.pp)]
        counts[0] -= self.embedding_as_layer
        counts[-1] -= self.loss_as_layer
        return counts

    def check_policy_depth(self, layers: int) -> None:
        """A listed layout describes the model that is trained, so it must have just that model's layers."""
        if self.listed_layers and sum(self.listed_layers) != layers:
            raise ConfigError(
                f"--pipeline_model_parallel_layout lists {sum(self.listed_layers)} layers, but the model has {layers}. "
                "Give one t for each."
            )

    def check_heads(self, count: int, name: str) -> None:
        """Refuse heads that TP, and then an all-to-all over CP, cannot share out."""
        if self.cp_comm_type == "a2a" and count % (self.tp * self.cp):
            raise ConfigError(
                f"--cp_comm_type a2a shares the model's {count} {name} among {self.tp} TP x {self.cp} CP ranks, which "
                f"do not divide them. Use --cp_comm_type all_gather, or sizes whose product is one of "
                f"{listed(divisors(count))}."
            )

    def __str__(self) -> str:
        sizes = {"TP": self.tp, "PP": self.pp, "VPP": self.vpp, "CP": self.cp, "EP": self.ep, "ETP": self.etp}
        parts = [f"{name}{size}" for name, size in (sizes | {"DP": self.dp}).items() if size > 1]
        return " + ".join(parts + ["SP"] * self.sequence_parallel) or "one rank"

    def _check_ranks(self, **sizes: int) -> None:
        needed = math.prod(sizes.values())
        if self.world % needed:
            given = " x ".join(f"--{name}_parallel_size {size}" for name, size in sizes.items() if size > 1)
            raise ConfigError(
                f"{given} needs a multiple of {needed} processes, but there are {self.world}. "
                f"Set NPROC_PER_NODE={needed} (under a scheduler, ask it for {needed} ranks), or choose sizes whose "
                f"product is one of {listed(divisors(self.world))}."
            )

    def _check_batch(self, config: TrainConfig) -> None:
        multiple = config.micro_batch_size * self.dp
        if config.max_tokens_per_microbatch is None and config.global_batch_size % multiple:
            below = config.global_batch_size // multiple * multiple
            nearest = " or ".join(str(size) for size in (below, below + multiple) if size)
            raise ConfigError(
                f"--global_batch_size {config.global_batch_size} is not a multiple of --micro_batch_size "
                f"{config.micro_batch_size} x {self.dp} data-parallel ranks. Use --global_batch_size {nearest}, "
                "or plan by tokens with --max_tokens_per_microbatch."
            )


def _in_proportion(total: int, shares: tuple[int, ...]) -> list[int]:
    """Every part with a share gets one before any gets two."""
    turns = sorted((given / share, part) for part, share in enumerate(shares) if share for given in range(total))
    taken = Counter(part for _, part in turns[:total])
    return [taken[part] for part in range(len(shares))]


def _spread(total: int, parts: int) -> list[int]:
    # The last part gets no extra layer, because it also runs the output projection.
    return [total // parts + (part < total % parts) for part in range(parts)]
