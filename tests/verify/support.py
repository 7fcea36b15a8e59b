import torch.distributed as dist

from swift_megatron.verify.run import verify
from tests.support.ranks import run_ranks
from tests.support.training import ranks_needed


def _verify_on_rank(config, steps, layers):
    verdict = verify(config, steps=steps, layers=layers, slack=1.0, say=lambda text: None)
    # Verification ends the process group, and `run_ranks` closes with a barrier.
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    return verdict


def run_verify(config, dp=1, steps=2, layers=None):
    return run_ranks(ranks_needed(config, dp), _verify_on_rank, config, steps, layers)[0]


def compared(verdict):
    return {(difference.quantity, difference.against) for difference in verdict.differences}


def assert_agrees(verdict):
    """Ten times closer than the command asks of gradients."""
    assert verdict.passed, verdict.conclusion()
    assert max(difference.worst[1] for difference in verdict.differences) < 1e-4
    gradients = [
        each for each in verdict.differences if each.quantity == "gradients" and each.against == "transformers"
    ]
    # Two implementations never round alike, so an error of 0 would mean that a run was compared with itself.
    assert all(difference.worst[1] > 0 for difference in gradients) and gradients
