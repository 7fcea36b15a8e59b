"""One file for each small vision-language model, named after its `model_type`, with `_variant` where needed.

Each has `save(folder, **options) -> config`, which writes the tokenizer and the processor's files, and may have
`extra_inputs(config, ids) -> dict` for what transformers' model takes beside the ids and the image processor's output,
and `adjust(model)` for its random weights.
"""
