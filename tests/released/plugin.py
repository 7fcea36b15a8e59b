"""A reward plugin written for ms-swift and TRL, with every `swift.*` import that the first release answered."""

import swift.plugin.orm
import swift.rewards.orm
from swift.plugin import AsyncORM
from swift.rewards import ORM, CosineReward, Format, MathAccuracy, RepetitionPenalty, SoftOverlong, orms
from swift.utils import get_logger

for module in (swift.plugin, swift.plugin.orm, swift.rewards.orm):
    assert (module.orms, module.ORM, module.AsyncORM, module.Format) == (orms, ORM, AsyncORM, Format)
assert [orms[name] for name in ("accuracy", "format", "cosine", "repetition", "soft_overlong")] == [
    *(MathAccuracy, Format, CosineReward, RepetitionPenalty, SoftOverlong)
]
get_logger().debug("loaded")


class LowIds(ORM):
    def __call__(self, completions, response_token_ids, **kwargs):
        return [sum(token < 100 for token in ids) / self.args.max_completion_length for ids in response_token_ids]


class Bookkeeping(AsyncORM):
    async def __call__(self, completions, messages, finish_reason, is_truncated, prompt_id, request_id, **kwargs):
        assert [turns[-1]["content"] for turns in messages] == completions
        assert [reason == "length" for reason in finish_reason] == list(is_truncated)
        assert len(set(prompt_id)) < len(set(request_id)) == len(kwargs["rollout_infos"])
        return [len(text) / 10 + level for text, level in zip(completions, kwargs["level"], strict=True)]


def odd_ids(prompts, completions, completion_ids, trainer_state, **kwargs):
    assert prompts[0][-1]["role"] == "user" and completions[0][0]["role"] == "assistant"
    progress = trainer_state.global_step / trainer_state.max_steps
    return [sum(token % 2 for token in ids) / len(ids) + progress for ids in completion_ids]


orms["low_ids"] = LowIds
orms["bookkeeping"] = Bookkeeping
