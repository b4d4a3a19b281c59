"""The table that PyTorch's `benchmarks/transformer/sdpa.py` prints, under the ids of Seatrial's own cases."""

import re

from seatrial.core.record import Status
from seatrial.logs.numbers import NUMBER, number
from seatrial.logs.readers.cells import Header
from seatrial.logs.reading import Reader, Reading

_SIZES = ("batch_size", "num_heads", "q_seq_len", "kv_seq_len", "embed_dim")
_DTYPES = {"bfloat16": "bf16", "float16": "f16", "float32": "f32"}
_MICROSECONDS = re.compile(r" ?\((?![mn]s)..?s\)")
"""However the micro sign was encoded."""
_FOLLOWED_LINES = 10


class SdpaTable(Reader):
    keywords = ("kv_seq_len",)

    def __init__(self, reading: Reading) -> None:
        super().__init__(reading)
        self._header: Header | None = None

    def read(self, line: int, text: str) -> None:
        if "kv_seq_len" in text.lower():
            header = Header(_MICROSECONDS.sub("", text))
            if header.has(*_SIZES):
                # A table in another unit ends the one before it too, and has no column that is read.
                self._header, self.follow = header, _FOLLOWED_LINES
            return
        row = self._header.row(text) if self._header else {}
        if not all(re.fullmatch(r"[1-9]\d{0,11}", row.get(name, "")) for name in _SIZES):
            return
        if self.reading.scanner.at_cut_end and text.startswith("|") and not text.endswith("|"):
            return
        self.follow = _FOLLOWED_LINES
        batch, heads, queries, keys, width = (int(row[name]) for name in _SIZES)
        dtype = row.get("dtype", "").removeprefix("torch.")
        values = f"b={batch},h={heads},hkv={heads},q={queries},kv={keys},d={width // heads}"
        causal = ",causal=1" if row.get("is_causal", "").lower() in ("true", "1") else ""
        kernel = row.get("backend", "").removeprefix("SDPBackend.").lower()
        for op, column in (("sdpa", "forward_time"), ("sdpa_backward", "backward_time")):
            if re.fullmatch(NUMBER, row.get(column, "")) and (time_us := number(row[column])) > 0:
                self.reading.record(
                    "bench",
                    Status.PASS,
                    line,
                    f"{time_us:.4g} us on the host's clock, with its results unchecked.",
                    # The script always runs on CUDA, and leaves that column out.
                    backend="torch:cuda" + (f":{kernel}" if kernel not in ("", "none") else ""),
                    op=op,
                    case=f"{op}:{values}{causal},dtype={_DTYPES.get(dtype, dtype)}",
                    metrics={"wall_us": time_us},
                    details={"clock": "wall"},
                )
