"""A sampler that asks one or more stock `vllm serve` processes. Rank 0 sends the weights and single-turn prompts."""

import json
import logging
import shlex
import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from itertools import cycle
from pathlib import Path
from urllib.parse import urlsplit

from swift_megatron.config import TrainConfig
from swift_megatron.config.teacher_servers import is_server_address
from swift_megatron.errors import ConfigError, RunError
from swift_megatron.rollout.engines.background import BackgroundSampler
from swift_megatron.rollout.engines.interface import InferenceEngine, PolicyWeights, Request, SamplingParams
from swift_megatron.rollout.engines.vllm.client import Client
from swift_megatron.rollout.engines.vllm.images import has_generate_route
from swift_megatron.rollout.engines.vllm.pool import ServerPool
from swift_megatron.rollout.engines.vllm.routing import SERVE_OPTION
from swift_megatron.rollout.engines.vllm.sampling import (
    INSTALL_COMMAND,
    LOGPROBS_MODE,
    EngineLimits,
    read_model_config,
)
from swift_megatron.rollout.engines.vllm.served_model import ConfigChanges
from swift_megatron.rollout.engines.vllm.server_background import BackgroundServers
from swift_megatron.rollout.engines.vllm.server_requests import ServerRequests
from swift_megatron.rollout.engines.vllm.server_turns import ServerEngine
from swift_megatron.rollout.engines.vllm.together import (
    SAMPLE,
    LoopThread,
    abandoning_the_step,
    all_or_none,
    concurrently,
    on_cuda,
    on_first_rank,
)
from swift_megatron.rollout.engines.vllm.weight_sync.keeper import WeightKeeper
from swift_megatron.rollout.engines.vllm.weight_sync.nccl_versions import nccl_mismatch
from swift_megatron.rollout.engines.vllm.weight_sync.transfer import SYNC, FolderTransfer, NcclTransfer, Transfer
from swift_megatron.types import CompletionOutput

logger = logging.getLogger(__name__)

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
    """A failure that no server makes up for raises `AbandonedStep`, on which the run saves and stops."""

    def __init__(
        self,
        config: TrainConfig,
        weights: PolicyWeights,
        model_folder: Path,
        work_dir: Path,
        max_model_len: int,
        changes: ConfigChanges,
    ) -> None:
        self._config, self._changes, clients = config, changes, sampler_clients(config)
        self._offer = offer = on_first_rank(CONNECT, partial(_inspect_all, config, ConfigChanges()))
        self._limits = EngineLimits(
            offer.context, read_model_config(config, model_folder).get_text_config().vocab_size, changes.images
        )
        self._limits.warn_if_shorter_than(max_model_len)
        self._transfer: Transfer = (
            NcclTransfer(weights) if offer.nccl_obstacle is None else FolderTransfer(weights, work_dir / "vllm-weights")
        )
        self._loop, self._pool = LoopThread(), ServerPool(clients, on_first_rank(CONNECT, lambda: uuid.uuid4().hex))
        self._keeper = WeightKeeper(self._pool, self._transfer, self._inspect_again)
        self._requests = ServerRequests(self._pool, self._limits)
        self._synced = False

    def sync(self) -> None:
        self._synced = False
        self._start_series()
        with abandoning_the_step():
            self._transfer.capture(0)
            on_first_rank(SYNC, lambda: self._loop.wait_for(self._keeper.load(0)))
        # The other ranks learn from the labels which servers have it.
        self._pool.version, self._synced = 0, True

    def generate(self, requests: Sequence[Request], params: SamplingParams) -> list[list[CompletionOutput]]:
        self._require_sync()
        with abandoning_the_step():
            return on_first_rank(SAMPLE, partial(self._generate, requests, params))

    def engine(self, params: SamplingParams) -> InferenceEngine:
        self._require_sync()
        return ServerEngine(self._loop, self._requests, params, self._limits)

    def background(self, *, in_flight: bool) -> BackgroundSampler:
        self._start_series()
        return BackgroundServers(self._loop, self._transfer, self._keeper, self._requests, self._limits)

    def close(self) -> None:
        self._loop.close()
        self._transfer.close()

    def _start_series(self) -> None:
        self._loop.wait_for(self._keeper.discard_all())
        self._pool.start_series()

    def _require_sync(self) -> None:
        if not self._synced:
            raise RunError("vLLM does not hold the policy's weights: no sync has succeeded since they changed.")

    def _generate(self, requests: Sequence[Request], params: SamplingParams) -> list[list[CompletionOutput]]:
        groups = self._loop.wait_for(all_or_none([self._requests.complete(each, params) for each in requests]))
        # The caller knows the version; here each sync starts again at 0.
        return [[replace(each, versions=None) for each in group] for group in groups]

    def _inspect_again(self, client: Client) -> None:
        offer = _inspect(self._config, self._changes, client, time.monotonic() + client.timeout)
        if offer.context < self._offer.context:
            raise ConfigError(f"{client.url} now holds {offer.context} tokens, and the run has {self._offer.context}.")
        if offer.nccl_obstacle and not self._offer.nccl_obstacle:
            raise ConfigError(f"{client.url} cannot take weights over NCCL any longer: {offer.nccl_obstacle}")


def check_servers(config: TrainConfig, changes: ConfigChanges) -> int:
    """Returns the most tokens that every server holds in a sequence."""

    def check() -> int:
        offer = _inspect_all(config, changes)
        if offer.nccl_obstacle and on_cuda():
            logger.warning("Weights go to vLLM through a folder, which is slower than NCCL: %s", offer.nccl_obstacle)
        return offer.context

    return on_first_rank(CONNECT, check)


def sampler_clients(config: TrainConfig) -> list[Client]:
    urls = config.vllm_server_base_url or [
        f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        for host, port in zip(config.vllm_server_host, cycle(config.vllm_server_port), strict=False)
    ]
    roots = [server_root(url) for url in urls]
    if len(set(roots)) < len(roots):
        raise ConfigError(f"A vLLM server is named twice in {' '.join(roots)}. Name each one once.")
    return [Client(root, config.vllm_server_timeout) for root in roots]


def server_root(url: str) -> str:
    if not is_server_address(url):
        raise ConfigError(
            f"{url!r} is not a server's address. Write --vllm_server_base_url http://HOST:PORT, "
            "or --vllm_server_host HOST --vllm_server_port PORT."
        )
    return url.rstrip("/").removesuffix("/v1")


def _inspect_all(config: TrainConfig, changes: ConfigChanges) -> _Offer:
    deadline = time.monotonic() + config.vllm_server_timeout
    offers = concurrently([partial(_inspect, config, changes, client, deadline) for client in sampler_clients(config)])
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
        images = changes.images if changes.images and changes.images.in_rows else None
        multimodal = (images and setting("model_config", "multimodal_config")) or {}
        replays = config.router_replay_mode == "R3"
        lacks_experts = replays and not setting("aux_output_config", "enable_return_routed_experts")
    except RunError as error:
        raise ConfigError(f"{error} {remedy}") from error
    if lacks_experts:
        raise ConfigError(
            f"{client.url} does not return the routed experts that --router_replay_mode R3 needs. {remedy}"
        )
    if images and (not multimodal or multimodal.get("language_model_only") or not has_generate_route(client)):
        raise ConfigError(f"{client.url} takes no images beside token ids. {remedy}")
    if images and (multimodal.get("mm_processor_kwargs") or {}) != images.processor.changed_settings:
        raise ConfigError(f"{client.url} would see images at another size than training does. {remedy}")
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
    if config.router_replay_mode == "R3":
        command += [SERVE_OPTION, "--enable-prefix-caching"]
    if changes.images:
        command += changes.images.serve_options()
    if changes.hf_overrides:
        command += ["--hf-overrides", json.dumps(changes.hf_overrides)]
    if on_cuda():
        command += ["--weight-transfer-config", NCCL_BACKEND, "--gpu-memory-utilization", "0.9"]
    return f"VLLM_SERVER_DEV_MODE=1 {shlex.join(command)}"
