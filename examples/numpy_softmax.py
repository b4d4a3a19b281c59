"""A right kernel to time and compare. Try: seatrial bench --backend examples/numpy_softmax.py"""

import numpy as np

import seatrial


@seatrial.kernel("softmax", framework="numpy", dtypes=["f32"])
def softmax(x: np.ndarray) -> np.ndarray:
    # More rounds make a slower candidate for `seatrial compare`.
    for _ in range(1):
        shares = np.exp(x - x.max(axis=-1, keepdims=True))
        shares /= shares.sum(axis=-1, keepdims=True)
    return shares
