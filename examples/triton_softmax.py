"""A Triton kernel as Seatrial sees it. Try: seatrial run --backend examples/triton_softmax.py"""

import torch
import triton
import triton.language as tl

import seatrial

LONGEST_ROW = 32768


@triton.jit
def softmax_rows(x, y, cols, row_stride, col_stride, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    col = tl.arange(0, BLOCK)
    values = tl.load(x + row * row_stride + col * col_stride, col < cols, -float("inf")).to(tl.float32)
    exponentials = tl.exp(values - tl.max(values, 0))
    tl.store(y + row * cols + col, exponentials / tl.sum(exponentials, 0), col < cols)


@seatrial.kernel("softmax", framework="torch", device="cuda")
def softmax(x: torch.Tensor) -> torch.Tensor:
    rows, cols = x.shape
    if cols > LONGEST_ROW:
        raise seatrial.Unsupported(f"a row must fit one block of {LONGEST_ROW}")
    y = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    softmax_rows[(rows,)](x, y, cols, *x.stride(), BLOCK=triton.next_power_of_2(cols))
    return y
