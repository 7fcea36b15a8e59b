from datasets import Dataset

from swift_megatron import TrainConfig, train

dataset = Dataset.from_json("examples/data/pairs.jsonl")
flags = {"lr": 1e-5, "num_train_epochs": 1, "dataset_shuffle": False, "logging_steps": 1}
config = TrainConfig.with_trl_defaults(task="dpo", output_dir="output/dpo", torch_dtype="float32", **flags)
train(config, model="HuggingFaceTB/SmolLM2-135M-Instruct", train_dataset=dataset)
