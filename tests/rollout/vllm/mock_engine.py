"""`vllm.LLM` as the colocated sampler meets it on a GPU: its memory, and what it changes in the process."""

import os
import random
import sys
import weakref
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace

import numpy as np
import torch

PARTS = {"weights", "kv_cache"}


def process_settings():
    return {
        "stream": torch.cuda.current_stream(),
        "threads": torch.get_num_threads(),
        "precision": torch.get_float32_matmul_precision(),
        "cudnn attention": torch.backends.cuda.cudnn_sdp_enabled(),
        "bf16 reduction": torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction,
        "recompile limit": torch._dynamo.config.recompile_limit,
        "environment": dict(os.environ),
        "generators": (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
    }


class Engine032:
    """Samples ids from each request's seed.

    Attributes:
        observe: Called with the name of each call, before it takes effect. It may raise.
        sampled_with: The weights that it held at each `generate`.
    """

    latest = None
    observe = staticmethod(lambda call: None)

    def __init__(self, **options):
        assert "enable_extensible_kv_cache" not in options
        Engine032.latest = self
        self.options, self.resident, self.weights, self.sampled_with = options, set(PARTS), None, []
        self.llm_engine = _StepEngine(self)
        self._change_the_process()
        self.observe("start")
        free, total = torch.cuda.mem_get_info()
        if options["gpu_memory_utilization"] * total > free:
            raise ValueError("less memory is free than was asked for")

    def sleep(self, level):
        self._called("sleep")
        assert self.options["enable_sleep_mode"]
        self.resident = set()
        if level == 2:
            self.weights = None

    def wake_up(self, tags):
        self._called(f"wake {' '.join(tags)}")
        assert not self.resident & set(tags)
        self.resident |= set(tags)

    def collective_rpc(self, method, kwargs=None):
        self._called(method)
        if method == "reload_weights":
            assert "weights" in self.resident
            self.weights = {name: tensor.clone() for name, tensor in kwargs["weights_iterator"]}

    def reset_prefix_cache(self):
        self._called("reset_prefix_cache")
        return True

    def generate(self, prompts, options, use_tqdm):
        self._called("generate")
        assert self.resident == PARTS
        self.sampled_with.append({name: tensor.cpu() for name, tensor in self.weights.items()})
        # As a module that is first imported now would.
        torch._dynamo.config.recompile_limit += 1
        self.settings = process_settings()
        outputs = ([_output(each, index) for index in range(each["n"])] for each in options)
        pairs = zip(prompts, outputs, strict=True)
        return [SimpleNamespace(prompt_token_ids=prompt["prompt_token_ids"], outputs=own) for prompt, own in pairs]

    def _change_the_process(self):
        torch.cuda.set_stream(torch.cuda.Stream())
        torch.set_num_threads(torch.get_num_threads() + 1)
        torch.set_float32_matmul_precision("high")
        torch.backends.cuda.enable_cudnn_sdp(False)
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
        os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "the engine's"
        os.environ.pop("NCCL_ASYNC_ERROR_HANDLING", None)
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(0)
        self.settings = process_settings()

    def _called(self, call):
        assert process_settings() == self.settings, f"{call} ran without the engine's own settings"
        self.observe(call)


class _StepEngine:
    """`LLM.llm_engine`. Each step gives every request one more token.

    Attributes:
        steps_left: By request.
        prompts: Of every request that it was given.
    """

    def __init__(self, llm):
        self.llm, self.options, self.steps_left, self.prompts = llm, {}, {}, []
        self.engine_core = SimpleNamespace(_finalizer=weakref.finalize(llm, list))

    def add_request(self, request_id, prompt, params):
        assert isinstance(request_id, str) and params["output_kind"] == "final"
        self.options[request_id], self.steps_left[request_id] = params, params["max_tokens"]
        self.prompts.append(prompt["prompt_token_ids"])

    def reset_encoder_cache(self):
        self.llm._called("reset_encoder_cache")

    def abort_request(self, request_ids):
        for each in request_ids:
            del self.steps_left[each]

    def step(self):
        assert self.llm.resident == PARTS and torch.cuda.current_stream() == self.llm.settings["stream"]
        self.llm.observe("step")
        ended = [each for each, left in self.steps_left.items() if left == 1]
        self.steps_left = {each: left - 1 for each, left in self.steps_left.items() if left > 1}
        return [SimpleNamespace(request_id=each, outputs=[_output(self.options[each], 0)]) for each in ended]


class Engine036(Engine032):
    def __init__(self, enable_extensible_kv_cache=None, **options):
        assert enable_extensible_kv_cache is False, "by default 0.36 caps torch's allocator, and so the trainer"
        super().__init__(**options)


def _output(options, index):
    ids = np.random.default_rng(options["seed"] + index).integers(10, min(options["logit_bias"]), options["max_tokens"])
    return SimpleNamespace(token_ids=ids.tolist(), logprobs=[{id_: SimpleNamespace(logprob=-1.0)} for id_ in ids])


def install_module(name, **members):
    """For the rest of this process, which must be a rank of its own."""
    module = sys.modules[name] = ModuleType(name)
    vars(module).update(members, __spec__=ModuleSpec(name, None))


def install_engine(engine=Engine036, observe=lambda call: None):
    Engine032.observe = staticmethod(observe)
    install_module("vllm", LLM=engine, SamplingParams=dict)
    install_module("vllm.sampling_params", RequestOutputKind=SimpleNamespace(FINAL_ONLY="final"))
