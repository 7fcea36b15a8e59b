"""Plans which tokens' keys and which recurrent states are kept between turns. It holds no tensors.

Texts form a radix tree. Each token has a place in a pool of keys and values, so a prefix is stored once however many
texts start with it. A recurrent layer can resume only where a snapshot of its state was taken.
"""

import itertools
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from swift_megatron.types import Tokens, common_prefix_length

Places = NDArray[np.int64]

# Templates that drop earlier reasoning also rewrite the last few tokens of the prompt, which open the answer.
REWRITE_MARGIN = 8
# Reading a prompt starts from at most one snapshot and takes at most two.
SNAPSHOTS_PER_PROMPT = 3


class Span(NamedTuple):
    """Tokens that a recurrent layer reads from snapshot `source` (None at a text's start) into snapshot `target`."""

    length: int
    source: int | None
    target: int | None


@dataclass(frozen=True, eq=False)
class Reading:
    """How a prefill reads one prompt.

    Attributes:
        places: Of each of its tokens in the pool.
        start: The first token that the pass computes. It always computes the last one, to sample from it.
        known: How many tokens the pool has already. The pass adds the others.
        spans: They cover the computed tokens in order. Only the last has no `target`.
    """

    tokens: Tokens
    places: Places
    start: int
    known: int
    spans: list[Span]

    @property
    def computed(self) -> int:
        return len(self.tokens) - self.start


@dataclass(eq=False)
class _Node:
    """A run of tokens that ends at position `stop`. `used` is the last pass that read it."""

    tokens: Tokens
    places: Places
    stop: int
    parent: "_Node | None"
    children: dict[int, "_Node"] = field(default_factory=dict)
    episodes: set[int] = field(default_factory=set)
    used: int = 0


def _past_image(text: Tokens, position: int) -> int:
    """The first position from this one on that holds text. Resuming at an image's ids would encode it again."""
    while 0 <= position < len(text) and text[position] < 0:
        position += 1
    return position


class PrefixCache:
    """Room comes first from what no episode needs, then from growth, then from the least recently used texts.

    Attributes:
        most_tokens, most_snapshots: The bounds, which may be raised. There are no snapshots without recurrent layers.
        pool_size, snapshot_count: How many places, and how many snapshots, have ever been handed out.
    """

    def __init__(self, most_tokens: int, most_snapshots: int) -> None:
        self.most_tokens, self.most_snapshots = most_tokens, most_snapshots
        self.pool_size = self.snapshot_count = 0
        self._root = _Node(np.zeros(0, np.int32), np.zeros(0, np.int64), 0, None)
        # In both, the oldest comes first and a node comes before its parent.
        self._needed: OrderedDict[_Node, None] = OrderedDict()
        self._released: OrderedDict[_Node, None] = OrderedDict()
        self._free_places: list[int] = []
        # Each node's snapshot holds the state after its last token. The oldest comes first.
        self._snapshots: OrderedDict[_Node, int] = OrderedDict()
        self._free_snapshots: list[int] = []
        self._pass = self._tokens_in_pass = self._prompts_in_pass = 0

    def start_pass(self) -> None:
        """What the prompts of one pass read or write is not evicted before the next."""
        self._pass += 1
        self._tokens_in_pass = self._prompts_in_pass = 0

    def cost(self, prompt: Tokens) -> int | None:
        """How many tokens `read` would compute. None if the prompt does not fit beside the others of this pass."""
        path, known = self._match(prompt)
        held = sum(min(node.stop, known) - node.stop + len(node.tokens) for node in path if node.used == self._pass)
        if self._tokens_in_pass + len(prompt) - held > self.most_tokens:
            return None
        if 0 < self.most_snapshots < SNAPSHOTS_PER_PROMPT * (self._prompts_in_pass + 1):
            return None
        return len(prompt) - self._resume(path, min(known, len(prompt) - 1))[0]

    def read(self, prompt: Tokens, episode: int) -> Reading:
        """Add a prompt whose `cost` is not None."""
        path, known = self._match(prompt)
        start, resumed = self._resume(path, min(known, len(prompt) - 1))
        source = None if resumed is None else self._snapshot(resumed)
        places = self._insert(prompt, episode)
        self._prompts_in_pass += 1
        spans, reached = [], start
        # Where two texts have parted, a third is likely to.
        for stop in sorted({known, _past_image(prompt, len(prompt) - REWRITE_MARGIN)}) if self.most_snapshots else ():
            if start < stop < len(prompt):
                target = self._snapshot(self._path(prompt[:stop])[-1])
                spans.append(Span(stop - reached, source, target))
                source, reached = target, stop
        return Reading(prompt, places, start, known, [*spans, Span(len(prompt) - reached, source, None)])

    def extend(self, text: Tokens, prompt_length: int, episode: int) -> tuple[Places, int | None]:
        """Add the tokens that were decoded after a prompt, unless that has been evicted. It counts as a pass.

        Returns:
            The places to fill with the text's last tokens, and the snapshot to fill with the state after it.
        """
        self.start_pass()
        _, known = self._match(text)
        if known < prompt_length:
            return np.zeros(0, np.int64), None
        places = self._insert(text, episode)[known:]
        return places, self._snapshot(self._path(text)[-1]) if self.most_snapshots else None

    def release(self, episode: int) -> None:
        """What only this episode needed stays readable until its room is wanted, as a system prompt should."""
        for node in [node for node in self._needed if episode in node.episodes]:
            node.episodes.remove(episode)
            if not node.episodes:
                self._released[node] = self._needed.pop(node)

    def _match(self, text: Tokens) -> tuple[list[_Node], int]:
        """The nodes that hold the text's longest stored prefix, which may end inside the last, and its length."""
        path: list[_Node] = []
        node, known = self._root, 0
        while known == node.stop and known < len(text) and (child := node.children.get(int(text[known]))):
            node, known = child, known + common_prefix_length(child.tokens, text[known:])
            path.append(node)
        return path, known

    def _resume(self, path: list[_Node], limit: int) -> tuple[int, _Node | None]:
        """The furthest position up to `limit` from which the model can go on, and the node with its state."""
        if not self.most_snapshots:
            return limit, None
        node = next((node for node in reversed(path) if node.stop <= limit and node in self._snapshots), None)
        return node.stop if node else 0, node

    def _path(self, text: Tokens) -> list[_Node]:
        """The nodes of `_match`, of which the last is split so that the prefix ends with it. It is marked as used."""
        path, known = self._match(text)
        if path and (excess := path[-1].stop - known):
            lower = path[-1]
            assert lower.parent
            tokens, places = lower.tokens[:-excess], lower.places[:-excess]
            upper = path[-1] = _Node(tokens, places, known, lower.parent, {}, set(lower.episodes), lower.used)
            lower.parent.children[int(tokens[0])] = upper
            lower.tokens, lower.places, lower.parent = lower.tokens[-excess:], lower.places[-excess:], upper
            upper.children[int(lower.tokens[0])] = lower
        for node in reversed(path):
            self._tokens_in_pass += len(node.tokens) * (node.used != self._pass)
            node.used = self._pass
            self._released.pop(node, None)
            self._needed[node] = None
            self._needed.move_to_end(node)
        return path

    def _insert(self, text: Tokens, episode: int) -> Places:
        last = (self._path(text) or [self._root])[-1]
        if missing := len(text) - last.stop:
            leaf = _Node(text[last.stop :].copy(), self._allocate(missing), len(text), last)
            last.children[int(leaf.tokens[0])] = leaf
        path = self._path(text)
        for node in path:
            node.episodes.add(episode)
        return np.concatenate([node.places for node in path])

    def _allocate(self, count: int) -> Places:
        while len(self._free_places) < count:
            if not self._released and self.pool_size < self.most_tokens:
                grown = min(self.most_tokens, self.pool_size + count - len(self._free_places))
                self._free_places += range(self.pool_size, grown)
                self.pool_size = grown
            else:
                self._evict((self._released or self._needed).popitem(last=False)[0])
        places = np.array(self._free_places[-count:], np.int64)
        del self._free_places[-count:]
        return places

    def _evict(self, node: _Node) -> None:
        assert node.parent and not node.children and node.used != self._pass
        del node.parent.children[int(node.tokens[0])]
        self._free_places += node.places.tolist()
        if node in self._snapshots:
            self._free_snapshots.append(self._snapshots.pop(node))

    def _snapshot(self, node: _Node) -> int:
        """The number of the node's snapshot, which is new if it had none."""
        if node not in self._snapshots:
            self._snapshots[node] = self._spare_snapshot()
        self._snapshots.move_to_end(node)
        return self._snapshots[node]

    def _spare_snapshot(self) -> int:
        if self._free_snapshots:
            return self._free_snapshots.pop()
        released = (node for node in self._released if node in self._snapshots)
        victims = itertools.chain(released, self._snapshots if self.snapshot_count >= self.most_snapshots else ())
        if victim := next(victims, None):
            return self._snapshots.pop(victim)
        self.snapshot_count += 1
        return self.snapshot_count - 1
