import shutil

import pytest
import torch.distributed as dist

from swift_megatron.cli.command import read_flags
from swift_megatron.config import TrainConfig
from swift_megatron.errors import ConfigError
from swift_megatron.inference.eval_flags import EvalCommand
from swift_megatron.inference.eval_run import run_evaluation
from swift_megatron.parallel.same_command import command_of
from swift_megatron.training.run import run_training
from tests.support.models import make_rows, save_tiny_model, write_rows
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


def _evaluate_own(commands):
    outcomes = []
    for argv in (each[dist.get_rank()] for each in commands):
        try:
            outcomes.append(str(run_evaluation(EvalCommand.parse(argv, read_flags(argv)))))
        except ConfigError as error:
            outcomes.append(str(error))
    return outcomes


@pytest.mark.medium
def test_a_sweep_of_evaluations_is_not_pooled_into_one(tmp_path):
    for seed, run in enumerate("ab"):
        (tmp_path / run / "final").mkdir(parents=True)
        save_tiny_model(tmp_path / run / "final", "llama", seed, num_hidden_layers=1)
        write_rows(tmp_path / run / "rows.jsonl", make_rows("sft", 4, seed))
    shutil.copytree(tmp_path / "a", tmp_path / "copy")

    def command(model, rows):
        flags = {"model": f"{model}/final", "val_dataset": f"{rows}/rows.jsonl", "output_dir": "results"}
        return [f"--{name}={tmp_path / path}" for name, path in flags.items()]

    commands = [(command("a", "a"), command(*other)) for other in (("b", "a"), ("a", "b"), ("copy", "copy"))]
    for weights, rows, copy in run_ranks(2, _evaluate_own, commands):
        assert "rank 0 has weights with the checksum" in weights and "Rank 1 has other validation rows" in rows
        assert copy.startswith(str(tmp_path / "results"))
