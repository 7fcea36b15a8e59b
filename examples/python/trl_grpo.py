from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer


def brevity(completions: list[list[dict[str, str]]], **_: object) -> list[int]:
    return [-len(completion[0]["content"]) for completion in completions]


dataset = Dataset.from_json("examples/data/pairs.jsonl").select_columns("prompt")
args = GRPOConfig(
    output_dir="output/trl_grpo",
    learning_rate=1e-5,
    max_steps=10,
    max_completion_length=32,
    shuffle_dataset=False,
    logging_steps=1,
    bf16=False,
)
GRPOTrainer(
    model="HuggingFaceTB/SmolLM2-135M-Instruct", args=args, train_dataset=dataset, reward_funcs=[brevity]
).train()
