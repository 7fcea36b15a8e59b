"""What a command line resolves to, under the first release and under today's code."""

from swift_megatron.config import parse_train_args


def resolved(task, arguments):
    """Every flag's value, once `arguments` are added to the shortest command of `task`."""
    given = {"--model": "model", "--dataset": "rows"}
    if task not in ("pt", "sft"):
        given["--rlhf_type"] = task
    if task in ("grpo", "ppo"):
        given["--reward_funcs"] = "format"
    words = arguments.split()
    words += [word for flag, value in given.items() if flag not in words for word in (flag, value)]
    return parse_train_args(task if task in ("pt", "sft") else "rlhf", words).config.model_dump(mode="json")
