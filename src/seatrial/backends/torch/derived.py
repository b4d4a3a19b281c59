"""The backward pass that autograd derives from a user's `sdpa`."""

import re
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from seatrial.backends.torch import kernels
from seatrial.core.errors import Unsupported

_NOT_DIFFERENTIABLE = re.compile("inplace operation|derivative for .* is not implemented|no autograd formula")


class DerivedBackward:
    """A kernel that was written for inference may have no gradient, and that is no fault of its own."""

    def __init__(self, forward: Callable[..., Any], grad_out: Any, *arguments: Any) -> None:
        self._forward, self._arguments = forward, arguments
        self.narrow_additions = 0
        """The most partial gradients that autograd adds into one 16-bit tensor, as it does for a tiled forward."""
        self._run = kernels.gradients(self._traced, grad_out, *arguments)

    def _traced(self, *leaves: Any) -> Any:
        try:
            out = self._forward(*leaves)
        except RuntimeError as error:
            # A forward pass that fails without autograd too is a failure, and raises here.
            self._forward(*self._arguments)
            raise Unsupported(f"autograd cannot follow this sdpa: {error}") from error
        if isinstance(out, torch.Tensor):
            if not out.requires_grad:
                raise Unsupported("autograd cannot follow this sdpa, and the file has no sdpa_backward")
            self.narrow_additions = _narrow_additions(out.grad_fn)
        return out

    def __call__(self) -> Any:
        try:
            return self._run()
        except RuntimeError as error:
            if found := _NOT_DIFFERENTIABLE.search(str(error)):
                raise Unsupported(f"autograd cannot follow this sdpa ({found[0]})") from error
            raise


def _narrow_additions(root: Any) -> int:
    uses: Counter[tuple[Any, int]] = Counter()
    waiting, seen = [root] if root else [], set()
    while waiting:
        for node, slot in waiting.pop().next_functions:
            if node is not None:
                uses[node, slot] += node._input_metadata[slot].dtype.itemsize == 2
                if node not in seen:
                    seen.add(node)
                    waiting.append(node)
    return max([*uses.values(), 1]) - 1
