"""The layouts that must match one rank. Between them, every two options meet in every way that can work."""

import itertools
from dataclasses import dataclass, field

CORE_TASKS = ("sft", "dpo", "kto", "grpo")
OTHER_TASKS = ("rm", "orpo", "simpo", "cpo", "ppo", "gkd")

# What each option adds to a command. DP is the ranks that are left over.
OPTIONS = {
    "tp": {"tp": 2},
    "sp": {"sp": True},
    "pp": {"pp": 2},
    "vpp": {"vpp": 2},
    "cp": {"cp": 2},
    "ep": {"ep": 2},
    "dp": {},
    "lora": {"tuner_type": "lora", "lora_rank": 4},
    "recompute": {"recompute_granularity": "full"},
    "budget": {"max_tokens_per_microbatch": 96},
}
OVERLAP = {"overlap_grad_reduce": True, "overlap_param_gather": True}
ROUTED = {"moe_aux_loss_coeff": 0.1, "moe_z_loss_coeff": 0.01}


@dataclass(frozen=True, eq=False)
class Row:
    """Attributes:
    extra: More flags, which must change no number.
    shared: Flags that do change the numbers, and so go to the run on one rank as well.
    """

    options: str
    family: str
    extra: dict = field(default_factory=dict)
    shared: dict = field(default_factory=dict)
    layers: int = 4
    tasks: tuple = CORE_TASKS

    def has(self, option):
        return option in self.options.split()

    @property
    def dp(self):
        return 2 if self.has("dp") else 1

    @property
    def flags(self):
        flags = {name: value for option in self.options.split() for name, value in OPTIONS[option].items()}
        return {"micro_batch_size": 2} | flags | self.shared | self.extra

    @property
    def one_rank_flags(self):
        return {"micro_batch_size": 8} | (OPTIONS["lora"] if self.has("lora") else {}) | self.shared

    def __str__(self):
        return "-".join([*self.options.split(), self.family])


EVERY_TASK = CORE_TASKS + OTHER_TASKS
QUICK = [
    Row("pp vpp recompute", "llama"),
    Row("tp sp ep lora budget", "qwen2_moe", shared=ROUTED),
    Row("cp", "llama", {"micro_batch_size": 4}),
]
ROWS = [
    *QUICK,
    Row("dp", "llama", {"micro_batch_size": 1}),
    Row("tp", "qwen3", tasks=EVERY_TASK),
    Row("tp sp", "qwen3"),
    Row("pp", "llama"),
    Row("tp pp", "llama"),
    Row("tp sp pp vpp cp ep recompute budget", "qwen3_moe", shared=ROUTED, tasks=EVERY_TASK),
    Row("tp sp dp recompute", "qwen3", OVERLAP),
    Row("pp vpp dp lora budget", "llama", OVERLAP, tasks=EVERY_TASK),
    Row("cp ep dp lora recompute", "qwen2_moe", shared=ROUTED),
    Row("tp cp lora budget recompute", "qwen3", {"use_distributed_optimizer": False, "cp_comm_type": "a2a"}),
    Row("ep dp", "qwen3_moe", OVERLAP, shared=ROUTED),
    Row("pp dp", "llama", {"decoder_first_pipeline_num_layers": 1, "use_distributed_optimizer": False}, layers=5),
    Row("pp vpp", "llama", {"pp": 3, "micro_batch_size": 1}, layers=7),
    Row("pp recompute", "llama", {"decoder_last_pipeline_num_layers": 2, "recompute_num_layers": 2}, layers=5),
    Row("tp sp recompute", "mixtral", {"etp": 2, "recompute_method": "block", "recompute_num_layers": 3}, ROUTED),
    Row("cp dp", "mistral", {"micro_batch_size": 1}, {"packing": True, "packing_length": 96, "max_length": 96}),
]


def can_work(options):
    needs = {"sp": {"tp"}, "vpp": {"pp"}}
    if "ep" in options and not (options & {"tp", "cp", "dp"} and ("sp" in options or "tp" not in options)):
        return False
    return all(needs.get(option, set()) <= options for option in options)


def pairs_in(option_sets):
    return {
        ((first, first in options), (second, second in options))
        for options in option_sets
        for first, second in itertools.combinations(OPTIONS, 2)
    }


def possible_pairs():
    choices = itertools.product((False, True), repeat=len(OPTIONS))
    return pairs_in(filter(can_work, (set(itertools.compress(OPTIONS, chosen)) for chosen in choices)))
