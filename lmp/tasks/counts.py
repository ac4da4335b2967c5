"""Use the counts of the training tokens to draw a softmax's candidates, and to start the tables."""

from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import NamedTuple, Protocol, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lmp.data.dataset import Streams
from lmp.data.tokens import TokenStream
from lmp.seeding import uniform
from lmp.settings import Settings

# A resumed run draws its candidates again, so these three are part of the stored format.
_COUNTED_TOKENS = 2**24
_EXCERPTS = 64
_FREQUENCY_POWER = 0.75

_SUBSPACE_ITERATIONS = 2
_EMBEDDING_RMS = 0.5
# This is added to a pair's expected count, so that one meeting of two rare tokens counts for less.
_SMOOTHING = 0.05


class Countable(Hashable, Protocol):
    """The tables can start from any text that gives a sample of its tokens, in reading order."""

    @property
    def vocab_size(self) -> int: ...

    def excerpts(self) -> np.ndarray: ...


class Text(NamedTuple):
    """This is the training text, and the weights with which its streams are mixed."""

    streams: tuple[TokenStream, ...]
    weights: tuple[float, ...]
    vocab_size: int

    @classmethod
    def of(cls, data: Streams, settings: Settings, vocab_size: int) -> Self:
        return cls((*data.train,), (*settings.data.weights,), vocab_size)

    def excerpts(self) -> np.ndarray:
        """Return the tokens to count: evenly spaced excerpts of each stream, by its weight."""
        weights = np.array(self.weights or (1,))
        # Where one stream is too short for its share, less is taken from the others too.
        sizes = np.array([len(stream.ids) for stream in self.streams])
        taken = weights * min(_COUNTED_TOKENS / weights.sum(), (sizes / weights).min())
        parts = []
        for stream, count in zip(self.streams, taken, strict=True):
            length = 1 + int(count / _EXCERPTS)
            parts += stream.excerpts(_EXCERPTS, length)
        return np.concatenate(parts)

    def counts(self) -> np.ndarray:
        return _counted(self.excerpts(), self.vocab_size)


def _counted(ids: np.ndarray, vocab_size: int) -> np.ndarray:
    """Count each token, and add one so that none is impossible."""
    blocks = np.array_split(ids, _EXCERPTS)  # bincount widens its input to 64 bits.
    return sum((np.bincount(block, minlength=vocab_size) for block in blocks), np.array(1.0))


class Candidates:
    """This draws `count` tokens for each sequence, with chances that grow with their `counts`."""

    def __init__(self, counts: np.ndarray, count: int, seed: int) -> None:
        weights = counts**_FREQUENCY_POWER
        self._ranked, self._count, self._seed = np.argsort(-counts, kind="stable"), count, seed
        # The most frequent tokens are always drawn, and the others share the remaining draws.
        remaining_weights = weights[self._ranked][::-1].cumsum()[::-1][:count]
        scale = ((count - np.arange(count)) / remaining_weights).max()
        chances = np.minimum(1, weights * scale)
        self._ends = chances[self._ranked].cumsum()[:-1]
        self.offsets = -np.log(chances).astype(np.float32)
        """Added to a token's logit, this makes up for how seldom the token is drawn."""

    def draw(self, positions: Sequence[int]) -> np.ndarray:
        """Return the candidates of the sequences at these positions in the order of the data.

        The chances are laid end to end, and each unit of that line gives the token at a random
        point in it. That varies less than independent draws would.
        """
        units = np.arange(self._count)[:, None]
        points = units + uniform(self._seed, units + self._count * np.array(positions))
        return np.ascontiguousarray(self._ranked[self._ends.searchsorted(points, "right")].T)


@lru_cache(maxsize=1)  # --time needs the same tables as the run that it plans.
def bigram_tables(text: Countable, width: int, seed: int) -> dict[str, Tensor]:
    """Return an embedding and a head whose product predicts each token from the one before it.

    The logits approximate log(frequency) + affinity. The embedding holds the leading left singular
    vectors of the affinities, and a constant. The head is the least-squares fit to that embedding.
    """
    ids = text.excerpts()
    counts = torch.from_numpy(_counted(ids, text.vocab_size)).float()
    forward, backward = (
        _Affinities(ids[:-1], ids[1:], counts),
        _Affinities(ids[1:], ids[:-1], counts),
    )
    frequency = counts / counts.sum()
    generator = torch.Generator().manual_seed(seed)

    # Subspace iteration finds the singular vectors. The weights favour frequent tokens.
    weight = frequency[:, None] ** 0.25
    right = torch.randn(len(counts), width - 1, generator=generator)
    for _ in range(_SUBSPACE_ITERATIONS):
        left = weight * (forward @ (weight * right))
        right = weight * (backward @ (weight * left @ _gram_power(left, -0.5)))
    # This power scales each vector by the square root of its singular value.
    left = forward @ (weight * right @ _gram_power(right, -0.75))
    # Only for a token that was never seen does this noise matter.
    left += 1e-3 * left.std() * torch.randn(left.shape, generator=generator)
    embedding = F.pad(F.rms_norm(left, [width - 1], eps=1e-30), (0, 1), value=1.0)

    scaled = frequency[:, None].sqrt() * embedding
    head = (backward @ (frequency[:, None] * embedding)) @ _gram_power(scaled, -1)
    head[:, -1] += frequency.log() - (frequency * frequency.log()).sum()
    return {"embedding": _EMBEDDING_RMS * embedding, "head": head}


def tied_table(text: Countable, width: int, seed: int) -> Tensor:
    """Return one table of unit variance, in which tokens with like neighbours are alike."""
    embedding, head = (table[:, :-1] for table in bigram_tables(text, width + 1, seed).values())
    embedding = embedding - embedding.mean(0)
    table = embedding / (embedding.std() + 1e-6) + F.rms_norm(head, [width])
    return table / (table.std() + 1e-6)


class _Affinities:
    """This sparse matrix says how much more often than by chance two tokens are neighbours."""

    def __init__(self, rows: np.ndarray, columns: np.ndarray, counts: Tensor) -> None:
        size = len(counts)
        keys = rows.astype(np.uint32 if size <= 2**16 else np.uint64) * size + columns
        pairs, seen = np.unique(keys, return_counts=True)
        row, self._columns = (torch.from_numpy(x.astype(np.int64)) for x in divmod(pairs, size))
        expected = counts[row] * counts[self._columns] / len(keys)
        self._values = torch.log1p(torch.from_numpy(seen) / (expected + _SMOOTHING))
        self._starts = torch.searchsorted(row, torch.arange(size))

    def __matmul__(self, dense: Tensor) -> Tensor:
        return F.embedding_bag(
            self._columns, dense, self._starts, mode="sum", per_sample_weights=self._values
        )


def _gram_power(x: Tensor, power: float) -> Tensor:
    """Return a power of xᵀx. Unlike single singular vectors, it hardly depends on rounding."""
    values, vectors = torch.linalg.eigh(x.double().T @ x.double())
    return ((vectors * (values + 1e-4 * values[-1] / len(values)) ** power) @ vectors.T).float()
