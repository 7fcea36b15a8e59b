from datasets import Dataset

from swift_megatron import TrainConfig, train


def brevity(completions: list[list[dict[str, str]]], **_: object) -> list[int]:
    return [-len(completion[0]["content"]) for completion in completions]


dataset = Dataset.from_json("examples/data/pairs.jsonl").select_columns("prompt")
flags = {"lr": 1e-5, "train_iters": 10, "max_completion_length": 32, "dataset_shuffle": False, "logging_steps": 1}
config = TrainConfig.with_trl_defaults(task="grpo", output_dir="output/grpo", torch_dtype="float32", **flags)
train(config, model="HuggingFaceTB/SmolLM2-135M-Instruct", train_dataset=dataset, reward_funcs=[brevity])
