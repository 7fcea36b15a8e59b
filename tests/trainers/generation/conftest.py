import pytest

pytest.register_assert_rewrite("tests.trainers.generation.support")


@pytest.fixture
def small_run(tiny_model, dataset, tmp_path):
    """`small_run(folder, task, **flags)` is a config that evaluates on seven rows."""
    from tests.trainers.generation.support import configure

    def build(name, task, family="llama", held_out=None, **flags):
        model = tiny_model(family, num_hidden_layers=2)
        if task == "gkd":
            flags["teacher_model"] = str(tiny_model(family, 1, num_hidden_layers=2))
        return configure(task, model, dataset(task), held_out or [dataset(task, 7, 1)], tmp_path / name, **flags)

    return build
