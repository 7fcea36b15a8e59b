"""A user's program, written against the first release (commit 3ce9ed3). It imports only what was public then.

Never adapt it to a later release: if it stops working, so do users' programs.
"""

import json
from pathlib import Path

from torch.nn.functional import logsigmoid
from transformers import AutoConfig, MixtralConfig

from swift_megatron import (
    MegatronDPOTrainer,
    ModelFamily,
    Pairs,
    TrainConfig,
    register_model_family,
    register_reward,
    register_trainer,
    train,
)


class EveryHook(MegatronDPOTrainer):
    def pair_loss(self, pairs, pack):
        assert isinstance(pairs, Pairs)
        chosen, rejected = self.rewards(pairs)
        drift = 0.01 * (pairs.chosen - pairs.reference_chosen) ** 2 + 0.02 * (pairs.rejected - pairs.reference_rejected)
        return super().pair_loss(pairs, pack) - 0.5 * logsigmoid(chosen - rejected) + drift

    def rewards(self, pairs):
        return pairs.chosen_log_ratio / pairs.chosen_length, 2 * pairs.rejected_log_ratio / pairs.rejected_length

    def nll_weight(self):
        return 3 * self.config.beta


class WithoutReference(MegatronDPOTrainer):
    needs_reference = False

    def pair_loss(self, pairs, pack):
        assert not pairs.reference_chosen.any() and not pairs.reference_rejected.any()
        return -logsigmoid(pairs.chosen_log_ratio / pairs.chosen_length - pairs.rejected / pairs.rejected_length)


class HighIds:
    def __init__(self, args):
        self.length = args.max_completion_length

    def __call__(self, completions, response_token_ids, **kwargs):
        return [sum(token > 200 for token in ids) / self.length for ids in response_token_ids]


class ByKeyword(MixtralConfig):
    model_type = "by_keyword"


class ByPosition(MixtralConfig):
    model_type = "by_position"


def register():
    register_trainer("every_hook", EveryHook)
    register_trainer(name="without_reference", trainer=WithoutReference)
    register_reward("first_id", lambda completion_ids, **_: [ids[0] / 300 for ids in completion_ids])
    register_reward(name="high_ids", function_or_class=HighIds)
    for config in (ByKeyword, ByPosition):
        AutoConfig.register(config.model_type, config, exist_ok=True)
    # The two read the same tensors, and differ in whether the config's window applies.
    family = ModelFamily(
        qkv_bias=lambda config: config.biased,
        qk_norm=True,
        sliding_window=True,
        moe_block="mixture",
        expert_projections=("gate", "up", "down"),
    )
    register_model_family(model_type="by_keyword", family=family)
    register_model_family("by_position", ModelFamily(lambda _: True, True, False, "mixture", ("gate", "up", "down")))
    assert family.qk_norm and family.sliding_window and not ModelFamily().qkv_bias(None)
    assert (family.moe_block, family.expert_projections) == ("mixture", ("gate", "up", "down"))


def main(runs):
    """The log lines of each run, given its flags."""
    register()
    folders = [train(TrainConfig(**flags)) for flags in runs]
    assert all(isinstance(folder, Path) for folder in folders)
    return [[json.loads(line) for line in (folder / "logging.jsonl").read_text().splitlines()] for folder in folders]
