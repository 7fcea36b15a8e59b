"""Which rank orthogonalises which matrix, and when. A pure function of what each rank holds."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from swift_megatron.engine.muon.matrices import Matrix

# What a rank orthogonalises in one round, unless a single matrix is larger.
ROUND_ELEMENTS = 1 << 25
# For each of them, at most: the stack, and the iteration's input, output, Gram matrix and polynomial, all in fp32.
_WORKSPACE_BYTES = 20


class Piece(NamedTuple):
    """A rectangle of a matrix."""

    matrix: Matrix
    row: int
    column: int
    rows: int
    columns: int

    @property
    def elements(self) -> int:
        return self.rows * self.columns


class Route(NamedTuple):
    """A piece's way between a rank that holds it and the matrix's owner. Every copy gets the update; one is `read`."""

    piece: Piece
    holder: int
    owner: int
    read: bool


@dataclass
class Round:
    """Attributes:
    owned, exchanged: The elements that each rank orthogonalises, and that pass between it and others.
    """

    routes: list[Route] = field(default_factory=list)
    owned: Counter[int] = field(default_factory=Counter)
    exchanged: Counter[int] = field(default_factory=Counter)


def plan_rounds(held: Sequence[Sequence[Piece]], limit: int) -> list[Round]:
    """`held` has each rank's pieces. A matrix goes to one of its holders, so one that is not split never travels."""
    holders: dict[Matrix, list[tuple[int, Piece]]] = defaultdict(list)
    for rank, pieces in enumerate(held):
        for piece in pieces:
            holders[piece.matrix].append((rank, piece))
    limit = max([limit, *(matrix.elements for matrix in holders)])
    rounds: list[Round] = []
    # Equal shapes follow one another, so they meet in a round and form a batch.
    for matrix in sorted(holders, key=lambda matrix: (-matrix.elements, matrix)):
        shares: Counter[int] = Counter()
        for rank, piece in holders[matrix]:
            shares[rank] += piece.elements
        for candidate in (*rounds, Round()):
            owner = min(shares, key=lambda rank: (candidate.owned[rank], -shares[rank]))
            exchanged = {**shares, owner: shares.total() - shares[owner]}
            if candidate.owned[owner] + matrix.elements <= limit and all(
                candidate.exchanged[rank] + elements <= 2 * limit for rank, elements in exchanged.items()
            ):
                break
        if not candidate.routes:
            rounds.append(candidate)
        candidate.owned[owner] += matrix.elements
        candidate.exchanged.update(exchanged)
        sources = {piece: rank for rank, piece in sorted(holders[matrix], key=lambda each: each[0] == owner)}
        candidate.routes += [Route(piece, rank, owner, sources[piece] == rank) for rank, piece in holders[matrix]]
    return rounds


def workspace_bytes(largest_matrix: int, total: int) -> int:
    """About what an update allocates on a rank, given the elements of one stage's largest matrix and of all."""
    return _WORKSPACE_BYTES * max(largest_matrix, min(total, ROUND_ELEMENTS))
