"""A sampler that asks one or more stock `vllm serve` processes. Rank 0 sends the weights and single-turn prompts."""

import asyncio
import json
import logging
import shlex
import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from itertools import cycle
from pathlib import Path
from urllib.parse import urlsplit

from swift_megatron.config import TrainConfig
from swift_megatron.errors import ConfigError, RunError
from swift_megatron.rollout.engines.interface import InferenceEngine, PolicyWeights, Request, SamplingParams
from swift_megatron.rollout.engines.vllm.client import Client
from swift_megatron.rollout.engines.vllm.sampling import (
    INSTALL_COMMAND,
    LOGPROBS_MODE,
    EngineLimits,
    read_completions,
    read_model_config,
    sampling_options,
)
from swift_megatron.rollout.engines.vllm.served_model import ConfigChanges
from swift_megatron.rollout.engines.vllm.server_turns import ServerEngine
from swift_megatron.rollout.engines.vllm.together import SAMPLE, concurrently, on_cuda, on_first_rank, wait_for
from swift_megatron.rollout.engines.vllm.weight_sync.nccl_versions import nccl_mismatch
from swift_megatron.rollout.engines.vllm.weight_sync.transfer import SYNC, FolderTransfer, NcclTransfer
from swift_megatron.types import CompletionOutput

logger = logging.getLogger(__name__)

# Enough to fill a server's batch, and well below the usual limit of 1,024 open files.
PROMPTS_IN_FLIGHT = 512
# A response is not streamed, so its time-out grows with its length.
SECONDS_PER_TOKEN = 1.0
CONNECT = "Connecting to vLLM"
_DEQUANTISED = "dequantised-model"
NCCL_BACKEND = '{"backend": "nccl"}'


@dataclass(frozen=True)
class _Offer:
    """What a server, or every one of several, can do.

    Attributes:
        nccl_obstacle: Why it cannot take weights over NCCL, or None if it can.
    """

    context: int
    nccl_obstacle: str | None


class ServerSampler:
    def __init__(
        self, config: TrainConfig, weights: PolicyWeights, model_folder: Path, work_dir: Path, max_model_len: int
    ) -> None:
        self._clients = _clients(config)
        offer = on_first_rank(CONNECT, partial(_inspect_all, config, ConfigChanges()))
        self._limits = EngineLimits(offer.context, read_model_config(config, model_folder).get_text_config().vocab_size)
        self._limits.warn_if_shorter_than(max_model_len)
        self._transfer = (
            NcclTransfer(self._clients, weights)
            if offer.nccl_obstacle is None
            else FolderTransfer(self._clients, weights, work_dir / "vllm-weights")
        )
        self._version: str | None = None

    def sync(self) -> None:
        self._version = None
        on_first_rank(SYNC, self._pause)
        self._transfer.send()
        self._version = on_first_rank(SYNC, self._publish)

    def generate(self, requests: Sequence[Request], params: SamplingParams) -> list[list[CompletionOutput]]:
        self._require_sync()
        return on_first_rank(SAMPLE, partial(self._generate, requests, params))

    def engine(self, params: SamplingParams) -> InferenceEngine:
        self._require_sync()
        return ServerEngine(self._clients, self._complete, self._check_weights, params, self._limits)

    def close(self) -> None:
        self._transfer.close()

    def _pause(self) -> None:
        """vLLM 0.36 fills its GPUs with the KV cache, and lends that to a weight update only once it is cleared."""
        for client in self._clients:
            client.post("/pause?mode=abort&clear_cache=true")

    def _publish(self) -> str:
        """Drop what the old weights computed, label the new ones, and let the servers sample again."""
        version = uuid.uuid4().hex
        reset = "/reset_prefix_cache?reset_running_requests=true"
        for client in self._clients:
            if not client.field(client.post(reset), reset, "success"):
                raise RunError(f"{client.url} kept the prefix cache of the old weights. Give this run its own server.")
            client.post("/update_weight_version", {"new_version": version})
            client.post("/resume")
        return version

    def _require_sync(self) -> None:
        if self._version is None:
            raise RunError("vLLM does not hold the policy's weights: no sync has succeeded since they changed.")

    def _check_weights(self) -> None:
        """A retry can reach a restarted server, which answers from the weights that it started with."""
        for client in self._clients:
            if client.field(client.get("/weight_info"), "/weight_info", "weight_version") != self._version:
                raise RunError(f"{client.url} lost this run's weights: it was restarted, or another run uses it too.")

    def _generate(self, requests: Sequence[Request], params: SamplingParams) -> list[list[CompletionOutput]]:
        sockets = asyncio.Semaphore(PROMPTS_IN_FLIGHT)

        async def complete(client: Client, request: Request) -> list[CompletionOutput]:
            async with sockets:
                return await self._complete(client, request, params)

        async def complete_all() -> list[list[CompletionOutput]]:
            return await asyncio.gather(*map(complete, cycle(self._clients), requests))

        groups = wait_for(complete_all())
        self._check_weights()
        return groups

    async def _complete(self, client: Client, request: Request, params: SamplingParams) -> list[CompletionOutput]:
        path = "/v1/completions"
        options = sampling_options(request, params, self._limits)
        body = {
            **options,
            "prompt": request.prompt.tolist(),
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
        }
        reply = await client.call("POST", path, body, extra_seconds=SECONDS_PER_TOKEN * options["max_tokens"])
        choices = sorted(client.field(reply, path, "choices"), key=lambda choice: client.field(choice, path, "index"))
        outputs = [
            (client.field(choice, path, "token_ids"), client.field(choice, path, "logprobs", "token_logprobs"))
            for choice in choices
        ]
        return read_completions(outputs, request, params, self._limits)


def check_servers(config: TrainConfig, changes: ConfigChanges) -> int:
    """Returns the most tokens that every server holds in a sequence."""

    def check() -> int:
        offer = _inspect_all(config, changes)
        if offer.nccl_obstacle and on_cuda():
            logger.warning("Weights go to vLLM through a folder, which is slower than NCCL: %s", offer.nccl_obstacle)
        return offer.context

    return on_first_rank(CONNECT, check)


def _clients(config: TrainConfig) -> list[Client]:
    urls = config.vllm_server_base_url or [
        f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        for host, port in zip(config.vllm_server_host, cycle(config.vllm_server_port), strict=False)
    ]
    roots = [_root(url) for url in urls]
    if len(set(roots)) < len(roots):
        raise ConfigError(f"A vLLM server is named twice in {' '.join(roots)}. Name each one once.")
    return [Client(root, config.vllm_server_timeout) for root in roots]


def _root(url: str) -> str:
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise ConfigError(
            f"{url!r} is not a server's address. Write --vllm_server_base_url http://HOST:PORT, "
            "or --vllm_server_host HOST --vllm_server_port PORT."
        )
    return url.rstrip("/").removesuffix("/v1")


def _inspect_all(config: TrainConfig, changes: ConfigChanges) -> _Offer:
    deadline = time.monotonic() + config.vllm_server_timeout
    offers = concurrently([partial(_inspect, config, changes, client, deadline) for client in _clients(config)])
    obstacle = next(filter(None, (offer.nccl_obstacle for offer in offers)), None)
    if obstacle is None and find_spec("vllm") is None:
        raise ConfigError(
            f"NCCL weight transfer needs vLLM beside the trainer too: {INSTALL_COMMAND}. "
            "Or start the server without --weight-transfer-config, to send weights through a folder."
        )
    return _Offer(min(offer.context for offer in offers), obstacle)


def _inspect(config: TrainConfig, changes: ConfigChanges, client: Client, deadline: float) -> _Offer:
    remedy = f"Start it with:\n  {_start_command(config, changes, client)}"
    if changes.dequantised:
        export = ["megatron", "export", "--model", config.model, "--to_hf", "true", "--output_dir", _DEQUANTISED]
        remedy = f"Dequantise the model with:\n  {shlex.join(export)}\n{remedy}"
    if not client.wait_until_up(deadline):
        raise ConfigError(
            f"no server answered at {client.url} within {client.timeout:g} s (--vllm_server_timeout). {remedy}"
        )
    path = "/server_info?config_format=json"
    try:
        info = client.get(path)
        setting = partial(client.field, info, path, "vllm_config")
        mode, context = setting("model_config", "logprobs_mode"), setting("model_config", "max_model_len")
        transfer = setting("weight_transfer_config") and setting("weight_transfer_config", "backend")
        quantization = changes.dequantised and setting("model_config", "quantization")
        overrides = changes.hf_overrides and setting("model_config", "hf_overrides")
    except RunError as error:
        raise ConfigError(f"{error} {remedy}") from error
    if quantization:
        raise ConfigError(f"{client.url} serves {quantization} weights, but training sends plain ones. {remedy}")
    if any((overrides or {}).get(key) != value for key, value in changes.hf_overrides.items()):
        raise ConfigError(f"{client.url} does not have the rope of --rope_scaling. {remedy}")
    if mode != LOGPROBS_MODE:
        raise ConfigError(f"{client.url} reports {mode}, but training needs log-probs after temperature. {remedy}")
    if not on_cuda():
        return _Offer(context, "the trainer has no GPU.")
    if transfer != "nccl":
        return _Offer(context, f"{client.url} was started without --weight-transfer-config '{NCCL_BACKEND}'.")
    return _Offer(context, nccl_mismatch(client.url, info))


def _start_command(config: TrainConfig, changes: ConfigChanges, client: Client) -> str:
    parts = urlsplit(client.url)
    model = _DEQUANTISED if changes.dequantised else config.model
    command = ["vllm", "serve", model, "--host", str(parts.hostname), "--port", str(parts.port or 80)]
    command += ["--logprobs-mode", LOGPROBS_MODE, "--generation-config", "vllm"]
    if changes.hf_overrides:
        command += ["--hf-overrides", json.dumps(changes.hf_overrides)]
    if on_cuda():
        command += ["--weight-transfer-config", NCCL_BACKEND, "--gpu-memory-utilization", "0.9"]
    return f"VLLM_SERVER_DEV_MODE=1 {shlex.join(command)}"
