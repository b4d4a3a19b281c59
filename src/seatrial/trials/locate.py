"""Says and draws where in a result the wrong elements lie."""

import math
from typing import Any

import numpy as np

from seatrial.ops.base import Picks, Result

_MAP_ROWS, _MAP_COLUMNS = 32, 64
_PLURALS = {"batch": "batches", "query": "queries"}


def coordinates(result: Result, picks: Picks) -> list[np.ndarray]:
    """The true index of each checked position, along each axis."""
    padded = (*picks, *[None] * len(result.shape))
    return [np.arange(length) if pick is None else pick for length, pick in zip(result.shape, padded, strict=False)]


def pattern(result: Result, indices: list[np.ndarray], wrong: np.ndarray) -> tuple[str, str]:
    """The kind of fault, and a phrase that places it."""
    if wrong.sum() == 1 and wrong.size > 1:
        at_end = wrong.flat[-1]
        return ("at an edge", "the very last") if at_end else ("scattered", "on its own")
    found = []
    for axis, (name, length) in enumerate(result.axes.items()):
        hit = np.asarray(wrong.any(axis=tuple(other for other in range(wrong.ndim) if other != axis)))
        # A few wrong elements always fall in a few rows. A pattern needs more than chance gives.
        ways = 1 if hit[hit.argmax() :].all() else math.comb(hit.size, min(int(hit.sum()), int((~hit).sum()), 4))
        by_chance = float(hit.mean()) ** int(wrong.sum()) * ways
        if by_chance <= 0.1 and (phrase := _along(name, length, indices[axis], hit)):
            found.append(phrase)
    if found:
        kind = "at an edge" if any(at_edge for at_edge, _ in found) else "in one part"
        return kind, "all in " + " and ".join(text for _, text in found)
    return ("throughout", "throughout") if wrong.mean() > 0.02 else ("scattered", "scattered")


def _along(name: str, length: int, indices: np.ndarray, hit: np.ndarray) -> tuple[bool, str] | None:
    bad = indices[hit]
    first, last, many = int(bad[0]), int(bad[-1]), _PLURALS.get(name, f"{name}s")
    to_the_end = last == length - 1
    if hit[hit.argmax() :][: bad.size].all():
        span = f"{many} {first} to {last}" if bad.size > 1 else f"{name} {first}"
        tile = first & -first
        if to_the_end and tile >= 4 and length - first <= tile:
            return True, f"{span} (past the last whole tile of {tile})"
        return to_the_end, f"the last {name}" if to_the_end and bad.size == 1 else span
    period = int(np.gcd.reduce(np.diff(bad)))
    if period > 1 and bad.size > 2:
        return False, f"{many} {first % period}, {first % period + period}, {first % period + 2 * period} and so on"
    return (False, f"{many} {', '.join(map(str, bad))}") if bad.size <= 4 else None


def error_map(result: Result, ratio: np.ndarray, not_finite: np.ndarray) -> dict[str, Any]:
    """The format is in docs/records.md."""
    levels = np.where(not_finite & (ratio > 1), 4, np.digitize(ratio, (1, 4, 64), right=True))
    levels = levels.reshape(-1, ratio.shape[-1])
    for axis, most in enumerate((_MAP_ROWS, _MAP_COLUMNS)):
        length = levels.shape[axis]
        levels = np.maximum.reduceat(levels, np.arange(min(length, most)) * length // min(length, most), axis=axis)
    spans = [
        f"{name} 0..{length - 1}" + (" (sampled)" if seen < length else "")
        for (name, length), seen in zip(result.axes.items(), ratio.shape, strict=True)
    ]
    cells = ["".join(map(str, row)) for row in levels]
    return {"shape": list(result.shape), "rows": " x ".join(spans[:-1]), "cols": spans[-1], "cells": cells}
