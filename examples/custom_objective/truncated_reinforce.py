"""A new GRPO loss: REINFORCE, with each token weighted by its probability ratio, held between 1/2 and 2."""

from torch import Tensor

from swift_megatron import PolicyLossInputs, register_policy_loss


def truncated_reinforce(inputs: PolicyLossInputs) -> Tensor:
    weights = (inputs.logprobs.detach() - inputs.old_logprobs).exp().clamp(0.5, 2.0)
    return -weights * inputs.advantages * inputs.logprobs


register_policy_loss("truncated_reinforce", truncated_reinforce)
