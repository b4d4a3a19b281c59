"""The interleaved timings of one metric of one case, and what is left of them once disturbed turns are set aside."""

import math
from dataclasses import dataclass, field
from statistics import median

Turn = tuple[float, float]
"""The baseline's and the candidate's value, from bursts that followed one another."""

_DISTURBED = 2.0
"""A burst this many times its own side's best was held up by something else, as when a BLAS thread has no core."""
_CALM_SHARE = 0.2
_UNEVEN_SHARE = 0.3


@dataclass
class Bursts:
    pairs: list[list[Turn]] = field(default_factory=list)
    """The turns of each pair of processes."""

    def _limits(self, more: list[Turn]) -> Turn:
        turns = [turn for pair in (*self.pairs, more) for turn in pair]
        return _DISTURBED * min(old for old, _ in turns), _DISTURBED * min(new for _, new in turns)

    def clean(self, turns: list[Turn]) -> list[Turn]:
        old_limit, new_limit = self._limits(turns)
        return [(old, new) for old, new in turns if old <= old_limit and new <= new_limit]

    def figures(self) -> list[tuple[float, float]]:
        """For each pair with a clean turn, the baseline's level and the log of the ratio.

        Neighbouring bursts meet the same load, so their ratio is steadier than either's time.
        """
        kept = list(filter(None, map(self.clean, self.pairs))) or self.pairs
        return [(median(old for old, _ in pair), median(math.log(new / old) for old, new in pair)) for pair in kept]

    def _shares_over(self, limits: Turn) -> list[float]:
        turns = [turn for pair in self.pairs for turn in pair]
        return [sum(turn[side] > limits[side] for turn in turns) / len(turns) for side in (0, 1)]

    @property
    def calm(self) -> bool:
        """If not, whole processes may be stuck in a slow mode, and a few pairs can agree by chance."""
        return max(self._shares_over(self._limits([]))) <= _CALM_SHARE

    @property
    def uneven(self) -> bool:
        """The candidate stalled far more often than the baseline, which may be its own doing."""
        # One limit for both, as the same short delay would else count against the faster side alone.
        limit = max(self._limits([]))
        old, new = self._shares_over((limit, limit))
        return new - old > _UNEVEN_SHARE
