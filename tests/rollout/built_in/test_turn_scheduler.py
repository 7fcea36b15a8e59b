"""The planning of turns and of their prefix cache, on a device that stores whole prefixes in place of keys."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from swift_megatron.rollout.engines.built_in.prefix_cache import REWRITE_MARGIN, PrefixCache
from swift_megatron.rollout.engines.built_in.turn_scheduler import CacheTraits, TurnBatch
from swift_megatron.rollout.engines.interface import SamplingParams
from swift_megatron.types import TurnRequest

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)
PARAMS = SamplingParams(max_tokens=9, eos_ids=(0,), vocab_size=5)


def next_token(text):
    return hash(text) % PARAMS.vocab_size


def alone(turn):
    text, tokens = tuple(turn.prompt.tolist()), []
    while len(tokens) < turn.max_tokens and tokens[-1:] != [0]:
        tokens.append(next_token((*text, *tokens)))
    return tokens


def prefixes(text):
    return [text[:stop] for stop in range(1, len(text) + 1)]


class Device:
    """A key, like a recurrent state, is the text up to its token, so a stale or misplaced one shows."""

    def __init__(self, batch, traits):
        self.batch, self.traits = batch, traits
        self.pool, self.snapshots, self.slots, self.rows, self.states = {}, {}, {}, {}, {}

    def prefill(self, prefill):
        texts = [tuple(reading.tokens.tolist()) for reading in prefill.readings]
        for reading, text in zip(prefill.readings, texts, strict=True):
            assert reading.start <= min(reading.known, len(text) - 1)
            self.pool |= zip(reading.places.tolist()[reading.known :], prefixes(text)[reading.known :], strict=True)
        for row, each, reading, text in zip(prefill.rows, prefill.completions, prefill.readings, texts, strict=True):
            assert [self.pool[place] for place in reading.places.tolist()] == prefixes(text)
            shared, at = len(each.share.request.prompt), reading.start
            if each.share in prefill.slots:
                self.slots[prefill.slots[each.share]] = prefixes(text)[:shared]
            self.rows[row], self.states[row] = prefixes(text)[shared:], text
            for span in reading.spans if self.traits.recurrent else ():
                assert (() if span.source is None else self.snapshots[span.source]) == text[:at]
                at += span.length
                self.snapshots[span.target] = text[:at]
        return list(map(next_token, texts))

    def run(self, planned):
        first = [token for prefill in planned.prefills for token in self.prefill(prefill)]
        decoded = np.zeros((len(planned.running), planned.steps))
        for row, each in enumerate(planned.running):
            text = tuple(each.text().tolist())
            text = text if each.tokens else (*text, next_token(text))
            self.rows[row] = self.rows[row][: each.offset]
            assert self.slots[planned.slots[each.share]] + self.rows[row] == prefixes(text[:-1])
            assert self.states[row] == text[:-1]
            for step in range(planned.steps):
                self.rows[row].append(text)
                self.states[row], text = text, (*text, next_token(text))
                decoded[row, step] = text[-1]
        rows, slots = self.batch.record(planned, np.array([first, first]), np.array([decoded, decoded]))
        for row, stop, places, snapshot in self.batch.kept:
            assert len(self.rows[row]) - (stop - len(places)) <= (self.traits.window or 999) or not len(places)
            self.pool |= zip(places.tolist(), self.rows[row][stop - len(places) : stop], strict=True)
            self.snapshots[snapshot] = self.states[row]
        for source, target, length in rows:
            self.rows[target], self.states[target] = self.rows[source][:length], self.states[source]
        for source, target, length in slots:
            self.slots[target] = self.slots[source][:length]


@seeded
@given(st.integers(0, 999), st.integers(1, 6), st.sampled_from([1, 2, 16]), st.sampled_from([None, 3]), st.booleans())
def test_turns_find_their_own_context_whenever_they_come_and_go(seed, rows, max_steps, window, recurrent):
    rng, traits = np.random.default_rng(seed), CacheTraits(lambda length: window or length, window, recurrent)
    batch = TurnBatch(rows, PARAMS, traits)
    device, texts = Device(batch, traits), dict.fromkeys(range(6), np.ones(12, np.int32))
    waiting, tickets = {}, iter(range(40))
    while (ticket := next(tickets, None)) is not None or waiting:
        episode, event = int(rng.integers(6)), rng.random()
        if ticket is not None:
            kept = texts[episode][: rng.integers(len(texts[episode]) + 1) if rng.random() < 0.4 else None]
            prompt = np.concatenate([kept, rng.integers(0, 3, rng.integers(not len(kept), 6), dtype=np.int32)])
            waiting[ticket] = TurnRequest(episode, episode // 3, prompt, int(rng.integers(1, 10)), 0)
            batch.add(ticket, waiting[ticket])
        if event < 0.1:
            batch.release(episode)
            waiting = {ticket: turn for ticket, turn in waiting.items() if turn.episode != episode}
        elif event < 0.2:
            batch.cancel(gone := int(rng.choice([*waiting])))
            del waiting[gone]
        for _ in range(rng.integers(4) if waiting else 0):
            planned = batch.plan(max_steps)
            assert len(planned.running) <= rows and (planned.size().passes or not waiting)
            device.run(planned)
            for ticket, completion in batch.take_finished().items():
                turn = waiting.pop(ticket)
                assert completion.tokens == alone(turn)
                texts[turn.episode] = completion.text()
    cache = batch.prefixes
    assert max(device.pool) < cache.pool_size <= cache.most_tokens
    assert max(device.snapshots.keys() - {None}, default=-1) < cache.snapshot_count <= cache.most_snapshots
    device.run(batch.plan(max_steps))
    assert not batch.plan(max_steps).running


def read(cache, text, episode=0):
    cache.start_pass()
    prompt = np.array(text, np.int32)
    cost = cache.cost(prompt)
    assert cache.read(prompt, episode).computed == cost
    return cost


@seeded
@given(st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=12).map(tuple), min_size=1, max_size=20))
def test_with_room_each_prefix_is_computed_and_stored_once(texts):
    cache, seen = PrefixCache(999, 0), set()
    for text in texts:
        assert read(cache, text) == max(1, len(set(prefixes(text)) - seen))
        seen |= set(prefixes(text))
    assert cache.pool_size == len(seen)


def test_a_released_episode_makes_room_and_leaves_the_system_prompt():
    cache = PrefixCache(999, 0)
    for episode in range(9):
        assert read(cache, [99] * 50 + [episode] * 10, episode) == (10 if episode else 60)
        cache.release(episode)
    assert cache.pool_size == 60


def test_a_full_cache_evicts_the_text_that_has_been_idle_longest():
    cache = PrefixCache(20, 0)
    assert [read(cache, [episode] * 10, episode) for episode in (1, 2, 1, 3, 1, 2)] == [10, 10, 1, 10, 1, 10]


def test_a_recurrent_state_is_kept_before_a_prompts_end_and_where_texts_part():
    cache, system = PrefixCache(999, 9), [9] * 50
    assert [read(cache, system + [each] * 20) for each in (1, 2, 3)] == [70, 70, 20]
    assert read(cache, system + [1] * 18 + [4] * 5) == REWRITE_MARGIN - 2 + 5
