"""Teachers that run in stock `vllm serve` processes, of which a row's tag chooses one."""

import asyncio
import logging
import shlex
import time
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from itertools import chain, islice

import numpy as np
import torch.distributed as dist
from numpy.typing import NDArray

from swift_megatron.data.io.readers import place, place_of
from swift_megatron.data.tokenize.tokens import text_vocab_size
from swift_megatron.engine.batching.replica_batch import ReplicaBatch
from swift_megatron.errors import ConfigError, RunError
from swift_megatron.parallel.collectives import exchange_objects, gather_objects
from swift_megatron.rollout.engines.vllm.client import Client
from swift_megatron.rollout.engines.vllm.images import VllmImages
from swift_megatron.rollout.engines.vllm.prompt_logprobs import prompt_logprobs, served_model, tokenizer_difference
from swift_megatron.rollout.engines.vllm.server import sampler_clients, server_root
from swift_megatron.rollout.engines.vllm.together import (
    abandoning_the_step,
    all_or_none,
    on_every_rank,
    on_first_rank,
    wait_for,
)
from swift_megatron.tasks.setup import Setup
from swift_megatron.trainers.distillation.teacher import TEACHER, TOP_IDS, TOP_LOGPROBS, Teacher
from swift_megatron.types import TEACHER_IDS, Floats, Sample, Tokens, as_bare_prompt, as_teacher_reads

_log = logging.getLogger(__name__)
# From all ranks together. More would only queue in the server, while their time-outs run.
_REQUESTS_IN_FLIGHT = 128
# Those that are searched for one with an image.
_STREAMED_ROWS = 256
# Ids and log-probs, with a row for each of a completion's tokens.
_Scores = tuple[NDArray[np.int64], Floats]


class ServerTeacher(Teacher):
    takes_temperature = False

    def __init__(self, setup: Setup) -> None:
        config, servers = setup.config, setup.config.teacher_servers
        self._setup, self._config, self._images = setup, config, VllmImages.of(setup)
        timeout = config.teacher_server_timeout
        self._clients = [Client(server_root(each.url), timeout, "--teacher_server_timeout") for each in servers]
        self._by_tag = {tag: client for each, client in zip(servers, self._clients, strict=True) for tag in each.tags}
        self.columns = (config.teacher_tag_key,) if len(servers) > 1 else ()
        self._names: dict[Client, str] = {}
        self._contexts: dict[Client, int] = {}
        # A run can save only if the rollout that the teacher failed on can be sampled again from its start.
        at_start = not config.task_spec.distils or config.steps_per_rollout == 1
        self._saves_on_failure = at_start and not config.async_generate
        if config.use_vllm and config.vllm_mode == "server":
            samplers = {_same_host(each.url) for each in sampler_clients(config)}
            for client in (each for each in self._clients if _same_host(each.url) in samplers):
                raise ConfigError(
                    f"{client.url} is both the --teacher_model_server and the server that samples, whose weights "
                    "become the student's. Start a second server for the teacher."
                )

    def check(self) -> None:
        self._names, self._contexts = on_first_rank("Checking --teacher_model_server", self._inspect_all)

    def with_logprobs(self, batch: ReplicaBatch, temperature: float) -> ReplicaBatch:
        scores = self._score(batch, 0)
        return batch.with_token_values(TEACHER, (logprobs[:, 0] for _, logprobs in scores))

    def with_top_logprobs(self, batch: ReplicaBatch, k: int) -> ReplicaBatch:
        scores = self._score(batch, k)
        batch = batch.with_token_values(TOP_IDS, (ids for ids, _ in scores))
        return batch.with_token_values(TOP_LOGPROBS, (logprobs for _, logprobs in scores))

    def summary(self) -> str:
        return ", ".join(f"{name} at {client.url}" for client, name in self._names.items())

    def _client_for(self, sample: Sample) -> Client:
        return self._by_tag[str(sample.columns[self.columns[0]])] if self.columns else self._clients[0]

    def _score(self, batch: ReplicaBatch, k: int) -> list[_Scores]:
        """On the last stage, whose TP and CP ranks divide their replica's requests: reading replies is slow work."""
        topology = batch.topology
        replica = topology.dp.rank() if topology.is_last_stage else None
        replicas = gather_objects(replica, topology.host)
        peers = [rank for rank, each in enumerate(replicas) if each == replica and each is not None]
        samples = list(enumerate(batch.samples))[peers.index(dist.get_rank()) :: len(peers)] if peers else []
        own: dict[int, _Scores] = {}

        async def ask() -> None:
            turns = asyncio.Semaphore(max(1, _REQUESTS_IN_FLIGHT * topology.layout.pp // len(replicas)))
            scores = await all_or_none([self._score_sample(sample, k, turns) for _, sample in samples])
            own.update(zip((index for index, _ in samples), scores, strict=True))

        with abandoning_the_step() if self._saves_on_failure else nullcontext():
            on_every_rank("Asking the teacher", lambda: wait_for(ask()))
        shares = exchange_objects(dict.fromkeys(peers, own), topology.host)
        return [scores for _, scores in sorted(chain(*(share.items() for share in shares)), key=lambda pair: pair[0])]

    async def _score_sample(self, sample: Sample, k: int, turns: asyncio.Semaphore) -> _Scores:
        (completion,) = sample.completions
        shape = len(completion.tokens), max(k, 1)
        ids, logprobs = np.zeros(shape, np.int64), np.zeros(shape, np.float32)
        for sequence, part in completion.sequences(as_teacher_reads(sample).prompt):
            scored = part.start + np.flatnonzero(completion.weights[part])
            if not len(scored):
                continue
            client, places = self._client_for(sample), scored + len(sequence) - part.stop
            if (length := int(places[-1]) + 1) >= self._contexts.get(client, length + 1):
                raise RunError(self._too_long(client, f"a sequence of {place_of(sample)} has {length} tokens"))
            async with turns:
                ids[scored], logprobs[scored] = await self._ask(client, sample, sequence[:length], places.tolist(), k)
        return ids, logprobs

    async def _ask(self, client: Client, sample: Sample, tokens: Tokens, places: list[int], k: int) -> _Scores:
        shown = (self._images, sample.images) if self._images and (tokens < 0).any() else None
        return await prompt_logprobs(client, tokens, places, k, shown)

    def _inspect_all(self) -> tuple[dict[Client, str], dict[Client, int]]:
        deadline = time.monotonic() + self._config.teacher_server_timeout
        for client in self._clients:
            try:
                self._inspect(client, deadline)
            except RunError as error:
                raise ConfigError(str(error)) from error
        self._check_lengths()
        return self._names, self._contexts

    def _inspect(self, client: Client, deadline: float) -> None:
        tokenizer, k = self._setup.tokenizer, self._config.gkd_logits_topk or 0
        if not client.wait_until_up(deadline):
            raise ConfigError(
                f"no server answered at {client.url} within {client.timeout:g} s (--teacher_server_timeout). Start it "
                f"with `vllm serve TEACHER --port PORT{f' --max-logprobs {k}' * bool(k)}`."
            )
        self._names[client], self._contexts[client] = served_model(client)
        size = text_vocab_size(tokenizer)
        if difference := tokenizer_difference(client, tokenizer, size):
            raise ConfigError(
                f"{self._names[client]} at {client.url} has another tokenizer than --model {self._config.model}: "
                f"{difference}. Serve a teacher with the same tokenizer."
            )
        probe = partial(prompt_logprobs, client, np.linspace(0, size - 1, 8).astype(np.int32), range(1, 8))
        wait_for(probe(0))
        try:
            if k:
                wait_for(probe(k))
        except RunError as error:
            raise ConfigError(
                f"--gkd_logits_topk {k} needs a server that was started with --max-logprobs {k} or more, and {error}"
            ) from error
        self._probe_with_images(client)

    def _probe_with_images(self, client: Client) -> None:
        data = self._setup.data
        if not (self._images and data.has_images):
            return
        rows = chain(data.train or islice(data.live or (), _STREAMED_ROWS), data.val or ())
        for row in islice((each for each in rows if (each.prompt < 0).any() and self._client_for(each) == client), 1):
            try:
                wait_for(self._ask(client, row, row.prompt, [len(row.prompt) - 1], 0))
            except RunError as error:
                raise ConfigError(
                    f"The teacher at {client.url} cannot read {place_of(row)} as the student does: {error} Serve "
                    f"a model with the student's image processor, with {shlex.join(self._images.serve_options())}."
                ) from error

    def _check_lengths(self) -> None:
        config, data, shortest = self._config, self._setup.data, min(self._contexts, key=self._contexts.__getitem__)
        sampled = config.max_completion_length if config.student_samples else 0
        for rows in filter(None, (data.train, data.val)):
            if TEACHER_IDS not in rows[0].columns and rows.lengths.max() + sampled < self._contexts[shortest]:
                continue
            for row in rows:
                if (length := max(_lengths(row, sampled))) >= self._contexts[client := self._client_for(row)]:
                    file, line = rows.origin(row.row)
                    cause = f"{place(data.report.files[file], line)} comes to {length} tokens with its completion"
                    raise ConfigError(self._too_long(client, cause))
        longest = data.max_length + sampled
        if (data.train is None or config.plays_episodes) and longest >= self._contexts[shortest]:
            _log.warning(
                "Warning: %s", self._too_long(shortest, f"the run stops if a sequence grows to {longest} tokens")
            )

    def _too_long(self, client: Client, cause: str) -> str:
        return (
            f"{cause}, but the teacher at {client.url} scores at most {self._contexts[client] - 1}. Raise the "
            "server's --max-model-len, or lower --max_length or --max_completion_length."
        )


def _lengths(row: Sample, sampled: int) -> Iterator[int]:
    """Of what the teacher may read: the prompt with a sampled completion, and with the dataset's answer."""
    yield len(as_teacher_reads(as_bare_prompt(row)).prompt) + sampled
    prompt = as_teacher_reads(row).prompt
    yield from (len(sequence) for each in row.completions for sequence, _ in each.sequences(prompt))


def _same_host(url: str) -> str:
    return url.replace("//localhost", "//127.0.0.1")
