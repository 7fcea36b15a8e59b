import pytest
import torch.distributed as dist

from swift_megatron.config import TrainConfig
from swift_megatron.errors import ConfigError
from swift_megatron.parallel.same_command import command_of
from swift_megatron.training.run import run_training
from tests.support.ranks import run_ranks
from tests.support.training import make_config


def test_nodes_may_keep_files_in_other_places_but_not_name_others():
    def command(step=None, **flags):
        return command_of(TrainConfig(**{"task": "sft", "model": "/a/qwen", "dataset": ["x"]} | flags), step)

    assert command() == command(model="/b/qwen", output_dir="elsewhere")
    assert command() not in (command(model="/a/llama"), command(seed=1), command(step=2))


def _error_of_own(configs):
    with pytest.raises(ConfigError) as raised:
        run_training(configs[dist.get_rank()])
    return str(raised.value)


@pytest.mark.medium
def test_ranks_with_different_layouts_are_refused_instead_of_waiting(tiny_model, dataset, tmp_path):
    configs = [make_config("sft", tiny_model(), dataset("sft"), pp=pp, output_dir=str(tmp_path)) for pp in (1, 2)]
    for error in run_ranks(2, _error_of_own, configs):
        assert "rank 0 has --pipeline_model_parallel_size 1, and rank 1 has 2." in error
    assert not list(tmp_path.iterdir())
