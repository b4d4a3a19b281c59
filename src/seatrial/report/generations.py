"""The terminal's table of `llm` Records: speed beside quality, and what each engine wrote."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from seatrial.core.record import Record
from seatrial.core.units import duration, figure, size
from seatrial.report.tables import Table

_COLUMNS: dict[str, tuple[str, Callable[[float], str]]] = {
    "load_us": ("load", duration),
    "first_token_us": ("first token", duration),
    "prefill_tok_s": ("prefill tok/s", figure),
    "decode_tok_s": ("decode tok/s", figure),
    "token_p99_us": ("p99", duration),
    "gb_s": ("GB/s", figure),
    "ceiling_share": ("ceiling", "{:.0%}".format),
    "peak_host_bytes": ("host", size),
    "peak_device_bytes": ("device", size),
    "perplexity": ("perplexity", figure),
    "kl_nats": ("KL", "{:.2g}".format),
    "top1_agreement": ("top-1", "{:.0%}".format),
}
_TEXT_CHARACTERS = 300


def table(records: Iterable[Record]) -> Table:
    """The fastest first. One that is not right has no speed, and comes last."""
    ranked = sorted(records, key=lambda record: -record.metrics.get("decode_tok_s", 0))
    shown = {name: column for name, column in _COLUMNS.items() if any(name in r.metrics for r in ranked)}
    rows = [
        [r.backend or "", r.status, *(spell(r.metrics[n]) if n in r.metrics else "" for n, (_, spell) in shown.items())]
        for r in ranked
    ]
    return ["backend", "status", *(heading for heading, _ in shown.values())], rows


def lines(records: Sequence[Record]) -> Iterator[str]:
    if any(record.details.get("stored_quantised") and "top1_agreement" in record.metrics for record in records):
        yield "The file is quantised already, so KL and top-1 leave out what that lost."
    for record in records:
        if "arithmetic" in record.details:
            yield f"{record.backend}, on {record.device}: {record.details['arithmetic']}"
        if record.text and not record.details.get("random_weights"):
            text = " ".join(record.text.split())
            yield f'  "{text[:_TEXT_CHARACTERS]}{"..." * (len(text) > _TEXT_CHARACTERS)}"'
