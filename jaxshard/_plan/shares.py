"""A mixture's weights as *shares*, which are whole numbers. Their sum is the period in which each is met exactly."""

import math
from collections.abc import Sequence
from fractions import Fraction

RESOLUTION = 100_000
_FINE_RESOLUTION = 2**40
Shares = tuple[int, ...]


def rounded(weights: Sequence[float]) -> Shares:
    """Exact where the weights are fractions with a common denominator up to RESOLUTION; otherwise rounded to that."""
    total = sum(map(Fraction, weights))
    exact = [Fraction(weight) / total for weight in weights]
    simple = [share.limit_denominator(RESOLUTION) for share in exact]
    period = math.lcm(*(share.denominator for share in simple))
    if period <= RESOLUTION and sum(simple) == 1 and all(abs(a - b) < 1e-9 for a, b in zip(exact, simple, strict=True)):
        return tuple(int(share * period) for share in simple)
    counts = [int(share * RESOLUTION) for share in exact]
    by_remainder = sorted(range(len(exact)), key=lambda i: counts[i] - exact[i] * RESOLUTION)
    for i in by_remainder[: RESOLUTION - sum(counts)]:
        counts[i] += 1
    return tuple(counts)


def tempered(sizes: Sequence[int], temperature: float) -> list[float]:
    """Weights that go as `size ** (1 / temperature)`."""
    return [(size / max(sizes)) ** (1 / temperature) for size in sizes]


def from_sizes(sizes: Sequence[int], temperature: float) -> Shares:
    """Shares for sources that are weighed by size.

    They are exact at a temperature of 1. At any other, they are fine enough that no source is left out for being small.
    """
    if temperature == 1:
        return tuple(size // math.gcd(*sizes) for size in sizes)
    weights = tempered(sizes, temperature)
    shares = rounded(weights)
    if all(share or not weight for share, weight in zip(shares, weights, strict=True)):
        return shares
    return tuple(math.ceil(weight * _FINE_RESOLUTION) for weight in weights)
