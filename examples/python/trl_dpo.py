from datasets import Dataset
from trl import DPOConfig, DPOTrainer

dataset = Dataset.from_json("examples/data/pairs.jsonl")
args = DPOConfig(
    output_dir="output/trl_dpo",
    learning_rate=1e-5,
    num_train_epochs=1,
    train_sampling_strategy="sequential",
    logging_steps=1,
    bf16=False,
)
DPOTrainer(model="HuggingFaceTB/SmolLM2-135M-Instruct", args=args, train_dataset=dataset).train()
