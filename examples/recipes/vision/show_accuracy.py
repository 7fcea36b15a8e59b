"""Generates in plain transformers with a model and with the newest checkpoint of a run, and prints their accuracies.

Usage: show_accuracy.py MODEL OUTPUT_DIR ROWS
"""

import json
import math
import re
import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

BATCH, MOST_TOKENS = 8, 12


def generate(name: str, processor: Any, rows: list[dict[str, Any]], folder: Path) -> list[str]:
    model, replies = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32), []
    for start in range(0, len(rows), BATCH):
        texts, pictures = [], []
        for row in rows[start : start + BATCH]:
            question = row["messages"][0]["content"].removeprefix("<image>")
            turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}
            texts.append(processor.apply_chat_template([turn], add_generation_prompt=True))
            pictures.append([Image.open(folder / row["images"][0])])
        inputs = processor(text=texts, images=pictures, padding=True, padding_side="left", return_tensors="pt")
        ids = model.generate(**inputs, max_new_tokens=MOST_TOKENS, do_sample=False)
        replies += processor.batch_decode(ids[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    return replies


def named_bin(text: str) -> str | None:
    """The first one, so that a wordy reply counts too."""
    found = re.search(r"\b(north|south|east|west)\b", text.lower())
    return found[0] if found else None


def main(model: str, output: Path, held_out: Path) -> None:
    transformers.logging.disable_progress_bar()
    checkpoint = max(output.rglob("checkpoint-*/config.json"), key=lambda path: path.stat().st_mtime).parent
    rows = [json.loads(line) for line in held_out.read_text().splitlines()]
    answers = [named_bin(row["messages"][1]["content"]) for row in rows]
    # The saved processor has the run's --max_pixels, so both models see the pictures as training did.
    processor, results = AutoProcessor.from_pretrained(checkpoint), []
    print(f"Accuracy on {len(rows)} held-out pictures, with its standard error. Guessing gives 0.25.")
    for label, name in (("before", model), ("after", str(checkpoint))):
        replies = generate(name, processor, rows, held_out.parent)
        accuracy = sum(named_bin(reply) == answer for reply, answer in zip(replies, answers, strict=True)) / len(rows)
        error = math.sqrt(accuracy * (1 - accuracy) / len(rows))
        print(f"  {label:>6}: {accuracy:.2f} +- {error:.2f}; its first replies are {replies[:4]}", flush=True)
        results.append((accuracy, error))
    (before, after), errors = zip(*results, strict=True)
    print(f"  It changed by {after - before:+.2f} +- {math.hypot(*errors):.2f}.")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))
