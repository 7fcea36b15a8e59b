import sys

import pytest

from swift_megatron.errors import ConfigError
from swift_megatron.plugins.loader import load_plugins

LENGTH = """
    from {module} import ORM, orms

    class Length(ORM):
        def __call__(self, completions, **kwargs):
            return [len(text) for text in completions]

    orms["length"] = Length
"""


@pytest.mark.parametrize("module", ["swift.rewards", "swift.plugin", "swift.plugin.orm"])
def test_an_ms_swift_plugin_loads_unchanged(plugin, scorer, score, module):
    load_plugins([plugin(LENGTH.format(module=module))])
    rewards = scorer("length")
    assert rewards.names == ["Length"]
    assert score(rewards, ["abc"]).item() == 3


def test_a_version_3_constructor_gets_the_flags_that_it_names(plugin, scorer, score):
    source = """
        from swift.plugin import ORM, orms
        from swift.utils import get_logger

        get_logger().info("loaded")

        class Limit(ORM):
            def __init__(self, max_completion_length, tokenizer=None, scale=2):
                self.value = scale * max_completion_length + tokenizer.eos_token_id

            def __call__(self, completions, **kwargs):
                return [self.value]

        orms["limit"] = Limit
    """
    load_plugins([plugin(source)])
    assert score(scorer("limit", max_completion_length=50), ["a"]).item() == 102


@pytest.mark.parametrize("module", ["swift.rewards", "swift.plugin"])
def test_an_installed_ms_swift_is_not_shadowed(plugin, scorer, score, tmp_path, monkeypatch, module):
    plugin("INSTALLED = True", "site/swift/__init__.py")
    plugin("class ORM: pass\norms = {'format': ORM}", "site/swift/rewards.py")
    monkeypatch.syspath_prepend(tmp_path / "site")
    load_plugins([plugin("\n    import swift.rewards" + LENGTH.format(module=module))])
    assert sys.modules["swift"].INSTALLED
    assert sys.modules["swift.rewards"].__file__ == str(tmp_path / "site/swift/rewards.py")
    assert score(scorer("length", "format"), ["<think></think><answer></answer>"]).tolist() == [[32, 1]]


def test_functions_are_found_by_name_before_built_in_rewards(plugin, scorer, score):
    plugin("VALUE = 7", "beside_the_plugin.py")
    source = """
        from beside_the_plugin import VALUE
        from trl.rewards import think_format_reward

        def accuracy(completions, **kwargs):
            return [VALUE for _ in completions]
    """
    load_plugins([plugin(source)])
    assert score(scorer("accuracy", "think_format_reward"), ["<think>a</think>b", "b"]).tolist() == [[7, 1], [7, 0]]


def test_a_function_in_two_files_is_refused(plugin, scorer):
    load_plugins([plugin("def mine(completions): ...", f"{folder}/plugin.py") for folder in "ab"])
    with pytest.raises(ConfigError, match="mine is defined in both .*a/plugin.py and .*b/plugin.py"):
        scorer("mine")


def test_each_file_runs_once(plugin, tmp_path, monkeypatch, capsys):
    path = plugin("print('ran')")
    monkeypatch.chdir(tmp_path)
    load_plugins([path, "plugin.py"])
    load_plugins([path])
    assert capsys.readouterr().out == "ran\n"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("x = 1\ny = x / 0", "plugin.py, line 2, failed to load: ZeroDivisionError"),
        ("x = 1\ndef", r"SyntaxError.*plugin.py, line 2"),
        ("raise SystemExit(0)", "SystemExit"),
        ("from swift.trainers import Trainer", "swift.trainers.*can import ORM"),
    ],
)
def test_a_failing_file_is_named_with_its_line(plugin, source, message):
    with pytest.raises(ConfigError, match=message):
        load_plugins([plugin(source)])


def test_a_missing_file_or_a_folder_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="absent.py does not exist"):
        load_plugins([str(tmp_path / "absent.py")])
    with pytest.raises(ConfigError, match="not a Python file"):
        load_plugins([str(tmp_path)])


# The names that ms-swift's example plugins import, in versions 4 and 3.
EXAMPLE_IMPORTS = [
    {
        "infer_engine": "RequestConfig, TransformersEngine",
        "infer_engine.protocol": "ChatCompletionResponse, ChatCompletionResponseChoice, RolloutInferRequest",
        "rewards": "ORM, AsyncORM, orms, rm_plugins",
        "rewards.rm_plugin": "DefaultRMPlugin",
        "rollout.gym_env": "ContextManager, Env, context_managers, envs",
        "rollout.multi_turn": "MultiTurnScheduler, multi_turns",
        "template": "Template",
        "utils": "get_logger, to_device",
    },
    {
        "llm": "PtEngine, RequestConfig, RolloutInferRequest, Template, to_device",
        "llm.infer.protocol": "ChatCompletionResponse, ChatCompletionResponseChoice",
        "plugin": "ORM, orms, rm_plugins",
        "plugin.context_manager": "ContextManager, context_managers",
        "plugin.env": "Env, envs",
        "plugin.multi_turn": "MultiTurnScheduler, multi_turns",
        "plugin.rm_plugin": "DefaultRMPlugin",
        "utils": "get_logger",
    },
]
EVERY_KIND_OF_PLUGIN = """
from typing import List, Optional

get_logger().warning_once("loaded")

class Judge(DefaultRMPlugin):
    def read(self, results: List[ChatCompletionResponse], template: Optional[Template] = None): ...

class Tips(MultiTurnScheduler): ...
class Maze(Env): ...
class Short(ContextManager): ...

class Length(ORM):
    def __call__(self, completions, **kwargs):
        return [len(text) for text in completions]

class Asks(Length):
    def __init__(self):
        self.template = Template()

rm_plugins["judge"], multi_turns["tips"], envs["maze"], context_managers["short"] = Judge, Tips, Maze, Short
orms.update(length=Length, asks=Asks)
"""


@pytest.mark.parametrize("imports", EXAMPLE_IMPORTS, ids=["4", "3"])
def test_a_plugin_with_ms_swifts_other_hooks_loads_and_using_one_is_refused(plugin, scorer, score, imports):
    header = "".join(f"from swift.{module} import {names}\n" for module, names in imports.items())
    load_plugins([plugin(header + EVERY_KIND_OF_PLUGIN)])
    assert score(scorer("length"), ["abc"]).item() == 3
    with pytest.raises(ConfigError, match="ms-swift's Template.*Install ms-swift"):
        scorer("asks")
