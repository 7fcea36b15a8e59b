"""`--test_convert_precision`: the same tokens through Megatron and through transformers, both in float32."""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor

from swift_megatron.checkpoint.convert import ExportInput
from swift_megatron.engine.batching.micro_batch import MicroBatch
from swift_megatron.engine.scoring import Forward
from swift_megatron.parallel.topology import Topology
from swift_megatron.types import Completion, Sample

_TEXT = "A checkpoint is only as good as the model that comes back out of it: 2 + 3 = 5, and 12 x 12 = 144."


@torch.no_grad()
def output_differences(megatron: ExportInput, hugging_face: ExportInput, topology: Topology) -> Tensor:
    """For each token, how far the two log-probs are apart; with a scalar head, the two scores."""
    tokens = np.array(megatron.tokenizer.encode(_TEXT), np.int32)
    return (_through_megatron(megatron, topology, tokens) - _through_transformers(hugging_face, tokens)).abs()


def _through_megatron(given: ExportInput, topology: Topology, tokens: np.ndarray) -> Tensor:
    chunk = given.in_float32().load(topology).chunks[0].eval()
    sample = Sample(0, tokens[:1], (Completion(tokens[1:], np.ones(len(tokens) - 1, np.float32)),))
    forward = Forward.run(chunk, MicroBatch.pack([sample], topology))
    return forward.label_logits() if given.source.architecture.head == "scalar" else forward.logprobs()


def _through_transformers(given: ExportInput, tokens: np.ndarray) -> Tensor:
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoModelForSequenceClassification

    source, ids = given.source, torch.from_numpy(tokens).long()[None]
    scalar, config = source.architecture.head == "scalar", copy.deepcopy(source.config)
    loader: Any = AutoModelForImageTextToText if source.is_wrapper else AutoModelForCausalLM
    if scalar:
        loader, config.num_labels = AutoModelForSequenceClassification, source.architecture.num_labels
    options = {"config": config, "dtype": torch.float32, "trust_remote_code": given.config.trust_remote_code}
    model = loader.from_pretrained(source.folder, **options)
    if source.adapter:
        from peft import PeftModel

        model.resize_token_embeddings(source.architecture.vocab_size, mean_resizing=False)
        model = PeftModel.from_pretrained(model, str(source.adapter.folder)).get_base_model()
    model.eval()
    if scalar:
        return model.score(model.base_model(ids).last_hidden_state)[0, :-1]
    return model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]
