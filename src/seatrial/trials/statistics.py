"""What a series of timings shows: its centre, how sure that is, and whether it moved."""

import math
from collections.abc import Sequence

import numpy as np

# A change of level is reported from this size on, and only where it stands out from the scatter.
DRIFT = 0.05


def interquartile_range(samples: Sequence[float]) -> float:
    low, high = np.percentile(samples, [25, 75])
    return float(high - low)


def median_uncertainty(samples: Sequence[float]) -> float:
    """Half the width of the median's 95% confidence interval, as a share of it. It assumes no distribution."""
    ordered = np.sort(samples)
    reach = math.ceil(0.98 * math.sqrt(ordered.size))
    middle = ordered.size // 2
    low, high = ordered[max(middle - reach, 0)], ordered[min(middle + reach, ordered.size - 1)]
    return float((high - low) / 2 / ordered[middle]) if ordered[middle] else 0.0


def level_change(samples: Sequence[float]) -> tuple[int, float] | None:
    """Where the series steps or has drifted most clearly, and the later median over the earlier, less one."""
    values = np.asarray(samples)
    least = max(values.size // 8, 5)
    if values.size < 2 * least:
        return None
    best: tuple[float, int, float] | None = None
    for split in np.unique(np.linspace(least, values.size - least, 13).astype(int)):
        (low_a, a, high_a), (low_b, b, high_b) = (
            np.percentile(side, [25, 50, 75]) for side in np.split(values, [split])
        )
        # The middle halves of the two sides must not even touch.
        gap = max(low_b - high_a, low_a - high_b)
        if a > 0 and gap > 0 and abs(b / a - 1) >= DRIFT:
            misfit = float(np.abs(values[:split] - a).sum() + np.abs(values[split:] - b).sum())
            best = min(best or (math.inf, 0, 0.0), (misfit, int(split), float(b / a - 1)))
    return best and best[1:]
