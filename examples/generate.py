"""Greedy generation with plain transformers: python examples/generate.py <checkpoint or hub id> <prompt> ..."""

import sys

from transformers import AutoModelForCausalLM, AutoTokenizer

checkpoint, *prompts = sys.argv[1:]
tokenizer = AutoTokenizer.from_pretrained(checkpoint)
model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype="float32")
for prompt in prompts:
    chat = [{"role": "user", "content": prompt}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    tokens = model.generate(**inputs, max_new_tokens=30, do_sample=False)
    print(tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
