"""The part of `vllm serve` that a teacher needs, on loopback, with transformers' model behind it."""

import threading

import torch
import transformers

from tests.rollout.vllm.mock_server import MockServer


class MockTeacher(MockServer):
    """It has vLLM's limits and its way to add the token itself to the likeliest ones."""

    def __init__(self, folder, max_model_len=256, max_logprobs=20, logits=False):
        super().__init__()
        self.model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self.max_model_len, self.max_logprobs, self.logits = max_model_len, max_logprobs, logits
        self.fails_after, self._one_at_a_time = None, threading.Lock()

    def reply(self, path, body):
        if path != "/v1/completions" or self.script[path]:
            return super().reply(path, body)
        if (k := body["prompt_logprobs"]) > self.max_logprobs:
            return 400, f"Requested prompt logprobs of {k}, which is greater than max allowed: {self.max_logprobs}"
        if len(body["prompt"]) + body["max_tokens"] > self.max_model_len:
            return 400, f"This model's maximum context length is {self.max_model_len} tokens."
        if self.fails_after is not None and len(self.bodies(path)) > self.fails_after:
            return 500, "the engine died"
        return super().reply(path, body)

    def answer(self, path, body):
        with self._one_at_a_time:
            match path:
                case "/v1/models":
                    return {"data": [{"id": "tutor", "max_model_len": self.max_model_len}]}
                case "/detokenize":
                    return {"prompt": self.tokenizer.decode(body["tokens"])}
                case "/v1/completions":
                    return {"choices": [{"prompt_logprobs": self._positions(body["prompt"], body["prompt_logprobs"])}]}
        return super().answer(path, body)

    @torch.no_grad()
    def _positions(self, ids, k):
        logits = self.model(torch.tensor([ids])).logits[0, :-1]
        return [None] + [
            {token: {"logprob": float(row[token])} for token in (own, *row.topk(k).indices.tolist())}
            for own, row in zip(ids[1:], logits if self.logits else logits.log_softmax(-1), strict=True)
        ]
