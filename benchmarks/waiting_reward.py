"""A reward that waits, as one does for a remote judge."""

import os
import time
from typing import Any

SECONDS = "BENCHMARK_REWARD_SECONDS"


def waiting(completion_ids: list[list[int]], **_: Any) -> list[float]:
    time.sleep(float(os.environ.get(SECONDS, "0")))
    return [float(sum(ids) % 7) for ids in completion_ids]
