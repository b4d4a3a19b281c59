"""Chooses the rows that a large case is checked on."""

import math
from collections.abc import Callable

import numpy as np

from seatrial.ops.base import Picks

ELEMENTS = 1 << 22
"""The most elements that a reference holds in one float64 array, where sampling can keep it to that."""


def sample(lengths: tuple[int, ...], fits: Callable[..., bool], strides: tuple[int, ...] = ()) -> Picks:
    """Halves the longest axis until `fits(*counts)` holds. Both ends of every axis are always kept.

    `strides` gives the elements that one step along each axis passes in the largest tensor.
    """
    counts = list(lengths)
    while not fits(*counts) and max(counts) > 2:
        longest = counts.index(max(counts))
        counts[longest] = max(counts[longest] // 2, 2)
    steps = strides or (1,) * len(lengths)
    return tuple(_pick(*axis) for axis in zip(lengths, counts, steps, strict=True))


def sample_rows(shape: tuple[int, ...]) -> Picks:
    """For an op that works on each row of the last axis apart."""
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape) - 1))
    return sample(shape[:-1], lambda *counts: math.prod(counts) * shape[-1] <= ELEMENTS, strides)


def _pick(length: int, count: int, stride: int) -> np.ndarray | None:
    if count >= length:
        return None
    # Where an index outgrows 16 bits, and where an offset in elements or in bytes outgrows 32.
    edges = [2**15, 2**16, *(2**power // stride for power in range(29, 33))]
    wanted = [length - 1, 0, *(edge + step for step in (1, 0, -1) for edge in edges), length - 2, 1]
    wanted = [index for index in dict.fromkeys(wanted) if 0 <= index < length][: max(count // 2, 2)]
    others = np.random.default_rng(length).integers(0, length, count - len(wanted))
    return np.unique(np.concatenate([wanted, others]))


def take(array: np.ndarray, picks: Picks) -> np.ndarray:
    """The picked part of an array. An axis of length 1 broadcasts, and is left whole."""
    if all(pick is None for pick in picks):
        return array
    axes = zip(picks, array.shape, strict=False)
    return array[np.ix_(*(np.arange(length) if pick is None or length == 1 else pick for pick, length in axes))]


def take64(array: np.ndarray, picks: Picks = ()) -> np.ndarray:
    return take(array, picks).astype(np.float64, order="C")
