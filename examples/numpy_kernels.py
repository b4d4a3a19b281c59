"""A kernel file with one planted bug. Try: seatrial check --backend examples/numpy_kernels.py"""

import numpy as np

import seatrial

TILE = 64


@seatrial.kernel("linear", framework="numpy", dtypes=["f32", "f16"])
def linear(x: np.ndarray, w: np.ndarray) -> np.ndarray:
    y = np.zeros((len(x), len(w)), x.dtype)
    # The bug: a last, partial tile is dropped. The count must round up.
    for tile in range(max(len(w) // TILE, 1)):
        columns = slice(tile * TILE, (tile + 1) * TILE)
        y[:, columns] = x.astype("float32") @ w[columns].astype("float32").T
    return y
