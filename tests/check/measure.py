"""What the ranks of a real run hold, counted from their tensors' storage."""

import torch

from tests.support.training import start_trainer


def _storages(tensors):
    return {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in tensors}


def _parameters(models):
    return [parameter for model in models for chunk in model.chunks for parameter in chunk.parameters()]


def _held(config):
    trainer = start_trainer(config)
    trainer.train_step()
    parameters = _parameters(learner.model for learner in trainer.learners.values())
    weights = _storages(parameters)
    optimizers = [
        part.optimizer for learner in trainer.learners.values() for part in learner.parts if not part.is_stub_optimizer
    ]
    state = [parameter for each in optimizers for group in each.param_groups for parameter in group["params"]]
    for optimizer in optimizers:
        state += [value for slots in optimizer.state.values() for name, value in slots.items() if name != "step"]

    def beside_weights(tensors):
        return sum(
            size for address, size in _storages(filter(torch.is_tensor, tensors)).items() if address not in weights
        )

    return {
        "stage": trainer.topology.pp.rank(),
        "steps": trainer.total_steps,
        "weights": sum(weights.values()),
        "gradients": sum(_storages(each.main_grad for each in parameters if each.requires_grad).values()),
        "optimizer": beside_weights(state),
        "reference": beside_weights(_parameters(filter(None, [getattr(trainer, "reference", None)]))),
        "reward_models": beside_weights(
            _parameters(trainer.rollouts.rewards.loaded if hasattr(trainer, "rollouts") else [])
        ),
    }


def held_on_rank(configs):
    return [_held(config) for config in configs]
