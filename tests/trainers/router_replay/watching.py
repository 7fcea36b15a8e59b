"""Watches what the MoE layers dispatch, without the product's own records, and names each token by its whole prefix."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import torch

from swift_megatron.engine.scoring import Forward
from swift_megatron.ops.packing import prefixes_of
from tests.support.ranks import run_ranks
from tests.support.training import ranks_needed, trace_on_rank


def watch_dispatch(chunks, note):
    """Call `note(chunk, layer, [t, experts] map)` with what each layer hands to Megatron's dispatcher."""
    for chunk in chunks:
        for layer in (each for each in chunk.decoder.layers if hasattr(each.mlp, "router")):
            dispatcher = layer.mlp.token_dispatcher

            def watched(hidden, chosen, probs, at=(chunk, layer.layer_number - 1), run=dispatcher.dispatch_preprocess):
                note(*at, chosen)
                return run(hidden, chosen, probs)

            dispatcher.dispatch_preprocess = watched


def chosen_sets(chosen):
    return [tuple(np.flatnonzero(row).tolist()) for row in chosen.cpu().numpy()]


def texts_of_pack(batch, topology):
    """For each token that this rank's routers get, the ids from its sequence's start to it. None on padding."""
    texts, leaves = {}, iter(batch.leaves)
    starts = np.cumsum([0, *(each.length for each in batch.segments)])
    for sample in batch.samples:
        for sequence, _ in sample.completions[0].sequences(sample.prompt):
            leaf = next(leaves)
            places = [
                at for node in (*prefixes_of(batch.segments, leaf), leaf) for at in range(*starts[node : node + 2])
            ]
            texts |= {place: tuple(sequence[: n + 1].tolist()) for n, place in enumerate(places)}
    own = batch.attention.layout.tokens
    if topology.layout.sequence_parallel:
        own = np.split(own, topology.tp.size())[topology.tp.rank()]
    return [texts.get(place) for place in own]


@dataclass
class Watched:
    """`passes[kind][step, layer, text]` is the set of choices that were dispatched for that text's last token."""

    trace: object
    passes: dict
    episodes: list
    held: list


def _watch_on_rank(config, prepare):
    passes, episodes, held = defaultdict(lambda: defaultdict(set)), [], []

    def start(trainer):
        if prepare:
            prepare(trainer)
        texts_by_attention, current, run = {}, {}, Forward.run

        def run_noted(model, batch):
            kind = "training" if torch.is_grad_enabled() else "scoring"
            texts_by_attention[batch.attention] = kind, texts_of_pack(batch, trainer.topology)
            held.extend(each.routing.indices for each in batch.completions if each.routing)
            return run(model, batch)

        def enter(layer, args, kwargs):
            current["pass"] = texts_by_attention.get(kwargs["packed_seq_params"].attention)

        def note(role, layer, chosen):
            if current["pass"]:
                kind, texts = current["pass"]
                for text, experts in zip(texts, chosen_sets(chosen), strict=True):
                    if text:
                        passes[role or kind][trainer.step, layer, text].add(experts)

        Forward.run = run_noted
        others = {"reference": trainer.reference, "critic": getattr(trainer.learners.get("critic"), "model", None)}
        for role, model in {None: trainer.policy.model, **others}.items():
            if model:
                watch_dispatch(model.chunks, lambda _, layer, chosen, role=role: note(role, layer, chosen))
                for layer in (layer for chunk in model.chunks for layer in chunk.decoder.layers):
                    layer.register_forward_pre_hook(enter, with_kwargs=True)
        next_groups = trainer.rollouts.next_groups

        def noted_groups():
            groups = next_groups()
            for group in groups:
                for each in group.episodes:
                    indices = each.routed_experts and each.routed_experts.indices
                    prompt = group.prompt.prompt if each.prompt is None else each.prompt
                    episodes.append((trainer.step, prompt, each, indices))
            return groups

        trainer.rollouts.next_groups = noted_groups

    trace = trace_on_rank(config, start)
    return Watched(trace, {kind: dict(each) for kind, each in passes.items()}, episodes, held)


def watch(config, prepare=None, dp=1, cuda=False):
    """All ranks' sightings together. `held` has a list for each rank."""
    ranks = run_ranks(ranks_needed(config, dp), _watch_on_rank, config, prepare, cuda=cuda)
    passes = defaultdict(lambda: defaultdict(set))
    for kind, seen in (pair for rank in ranks for pair in rank.passes.items()):
        for key, choices in seen.items():
            passes[kind][key] |= choices
    episodes = [
        (*copies[0][:3], next((each[3] for each in copies if each[3] is not None), None))
        for copies in zip(*(rank.episodes for rank in ranks), strict=True)
    ]
    return Watched(ranks[0].trace, passes, episodes, [rank.held for rank in ranks])
