"""However a log was saved, pasted, cut or damaged, it reads the same, or at least does no harm."""

import codecs
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tool_logs import EVERY_TOOL, REGISTERS, observer, of_kind, read

from seatrial.logs.numbers import number
from seatrial.logs.scanner import LONGEST_LINE
from seatrial.results.folder import encode

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=60)
tools = st.sampled_from(sorted(EVERY_TOOL))


def meaning(records):
    return [(one.kind, one.status, one.cause, one.case, one.device, one.metrics, one.samples) for one in records]


def prefixed(prefix):
    return lambda log: "".join(prefix + line for line in log.splitlines(keepends=True))


SAVED_AS = {
    "github": prefixed("2026-03-01T09:00:00.1234567Z "),
    "gh run view": prefixed("bench (ios)\tRun tests\t2026-03-01T09:00:00.1234567Z "),
    "jenkins": prefixed("[2026-03-01T09:00:00.123Z] "),
    "fastlane": prefixed("[09:00:00]: ▸ "),
    "logcat": prefixed("03-01 09:00:00.123  4242  4243 I llama   : "),
    "nslog": prefixed("2026-03-01 09:00:00.123456+0100 Bench[42:4242] "),
    "syslog": prefixed("Mar  1 09:00:00 farm-7 bench[42]: "),
    "compose": prefixed("bench-1  | "),
    "ctest": prefixed("17: "),
    "srun": prefixed("  7: "),
    "srun, heterogeneous": prefixed("P1  7: "),
    "teamcity": prefixed("[09:00:00] :\t [Step 2/5] "),
    "teamcity, standard error": prefixed("[09:00:00]W:\t\t [Step 2/5] "),
    "ray": prefixed("(Worker pid=42) "),
    "a prefix of nobody's": prefixed("rack7 job-12 » "),
    "kubernetes": prefixed("2026-03-01T09:00:00.123456789Z stdout F "),
    "gitlab": prefixed("2026-03-01T09:00:00.123456Z 01O "),
    "buildkite": prefixed("\x1b_bk;t=1700000000000\x07"),
    "logging": prefixed("INFO:root:"),
    "logging with times": prefixed("2026-03-01 09:00:00,123 - farm.runner - INFO - "),
    "tput": lambda log: "".join(f"\x1b[31m{line}\x1b(B\x1b[m\n" for line in log.splitlines()),
    "from a web page": lambda log: log.replace("  ", "\xa0 "),
    "quoted": prefixed("> "),
    "colours": lambda log: re.sub(r"(\w{3}) ", "\x1b[1;33m\\1\x1b[0m ", log),
    "crlf": lambda log: log.replace("\n", "\r\n"),
    "adb": lambda log: log.replace("\n", "\r\r\n"),
    "cr": lambda log: log.replace("\n", "\r"),
    "bom": lambda log: log.encode("utf-8-sig"),
    "utf-16": lambda log: log.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda log: codecs.BOM_UTF16_BE + log.encode("utf-16-be"),
    "utf-16 without a mark": lambda log: log.encode("utf-16-le"),
    "utf-16 appended": lambda log: b"first run\n" + log.encode("utf-16-le"),
    "windows-1252": lambda log: log.encode("cp1252"),
    "mojibake": lambda log: log.encode().decode("cp437"),
    "broken bytes": lambda log: b"a\xff\xc3(\x80\n" + log.encode() + b"\xf0\x9f\n",
    "decimal commas": lambda log: re.sub(r"(?<!OS )(?<!OS \d)(\d)\.(\d)", r"\1,\2", log),
    "fenced": lambda log: f"It fails here:\n\n```console\n{log}```\nAny idea?\n",
    "no last line end": lambda log: log.rstrip("\n"),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_log_reads_the_same_however_it_was_saved(form):
    for tool, log in EVERY_TOOL.items():
        assert meaning(read(SAVED_AS[form](log))) == meaning(read(log)), tool


@pytest.mark.parametrize("form", ["logging", "buildkite", "tput", "kubernetes"])
def test_json_that_is_cut_between_results_is_a_failure_under_any_prefix(form):
    log = EVERY_TOOL["llama-bench json"].partition("},")[0] + "},\n"
    assert read(SAVED_AS[form](log))[-1].cause == "interrupted"


def test_line_numbers_are_those_of_grep_past_progress_bars():
    assert read(f"start\n10%\r50%\r100%\n{REGISTERS}\n")[0].details["line"] == 3


@seeded
@given(tools, st.sampled_from(["crlf", "utf-16", "colours"]), st.integers(1, 300))
def test_the_size_of_the_pieces_changes_nothing(tool, form, piece):
    log = SAVED_AS[form](EVERY_TOOL[tool])
    assert read(log, piece) == read(log)


@seeded
@given(st.lists(tools, min_size=2, max_size=5, unique=True))
def test_several_tools_in_one_file_keep_all_their_results_and_causes(names):
    def results(records):
        return [
            (one.kind, one.status.failed or one.status, one.case, one.metrics)
            for one in records
            if one.kind not in ("device", "finding")
        ]

    def causes(records):
        return {one.cause for one in of_kind(records, "finding") if one.status.failed} - {"unknown"}

    apart = [record for name in names for record in read(EVERY_TOOL[name])]
    together = read("".join(EVERY_TOOL[name] for name in names))
    assert sorted(results(together), key=str) == sorted(results(apart), key=str)
    assert causes(together) == causes(apart)


@pytest.mark.parametrize("tool", EVERY_TOOL)
def test_a_cut_at_any_byte_invents_no_pass_and_no_figure(tool):
    def passes(records):
        found = set()
        for one in records:
            if one.status == "pass" and one.kind not in ("finding", "device"):
                # Where XCTest's list of values is cut, its own mean stands in for the median.
                exact = one.samples if "measurements" in one.details else one.metrics
                found |= {(one.kind, one.case), *((one.case, name, one.metrics[name]) for name in exact)}
        return found

    log = EVERY_TOOL[tool].encode()
    whole = passes(read(log))
    for cut in range(len(log)):
        assert passes(read(log[:cut])) <= whole, log[:cut][-80:]


@pytest.mark.parametrize("offset", [-4200, -4096, -60, 0, 30])
def test_a_message_is_found_once_wherever_an_endless_line_is_cut(offset):
    piece = LONGEST_LINE // 4
    for message, kind in ((REGISTERS, "finding"), (observer().strip(), "llm")):
        (record,) = read("x" * (LONGEST_LINE + piece + offset) + f" {message} " + "y" * LONGEST_LINE, piece)
        assert (record.kind, record.status.judged, record.details["line"]) == (kind, True, 1)
        assert "count" not in record.details
        assert len(encode(record)) < 2000


_LINES = [line for log in EVERY_TOOL.values() for line in log.splitlines(keepends=True)]
_HOSTILE = [
    "9" * 400,
    "-0",
    "1e99",
    "nan",
    "1,2.3,4",
    "٣²",
    '"',
    "{",
    "}",
    "[",
    "|",
    "\x1b]0;t\x07",
    "\x9b2J",
    "\u202e",
    "\r",
]


@st.composite
def damaged_lines(draw):
    line = draw(st.sampled_from(_LINES))
    start = draw(st.integers(0, len(line)))
    return line[:start] + draw(st.sampled_from(["", "", *_HOSTILE])) + line[start + draw(st.integers(0, 3)) :]


@settings(seeded, max_examples=200)
@given(st.lists(damaged_lines().map(str.encode) | st.binary(max_size=20), max_size=30))
def test_any_mixture_gives_records_that_can_be_stored_and_shown(pieces):
    records = read(b"".join(pieces))
    assert records
    for record in records:
        assert not re.search(rb"\\u001b|\xc2\x9b|\xe2\x80\xae", encode(record))
        assert all(abs(value) < float("inf") for value in record.metrics.values())


@pytest.mark.parametrize(
    ("cells", "rate"),
    [
        ("2,048;1,024;0;829,485,622;1,234.50", 1234.5),
        ("2.048;1.024;0;829.485.622;1.234,50", 1234.5),
        ("2\xa0048;1\xa0024;0;829\xa0485\xa0622;1\xa0234,50", 1234.5),
        ("2'048;1'024;0;829'485'622;1'234.50", 1234.5),
        ("2,048;1,024;0;829,485,622;1,235", 1235),
        ("2048;1024;0;829149797571;1,235", 1.235),
        ("2048;1024;0;;1,235", None),
    ],
)
def test_llama_benchs_csv_reads_rightly_or_not_at_all_after_a_spreadsheet(cells, rate):
    (record,) = read(f"Model Type;Backends;N Batch;N Prompt;N Gen;Avg Ns;Avg Ts\nllama 1B;CUDA;{cells}\n")
    assert (record.backend, record.case, record.metrics.get("prefill_tok_s")) == ("ggml:CUDA", "pp1024", rate)
    assert record.status == ("pass" if rate else "unknown")


def test_a_row_that_cannot_be_read_is_not_dropped_in_silence():
    good, bad = read("model_type,n_prompt,n_gen,avg_ns,avg_ts\nm,512,0,1,80.25\nm,#REF!,0,1,90.25\n")
    assert (good.status, good.backend, bad.status, bad.details["line"]) == ("pass", "ggml", "unknown", 3)


@pytest.mark.parametrize(
    ("text", "value"),
    [("0,048", 0.048), ("1,234.5", 1234.5), ("1.234,5", 1234.5), ("1,234,567", 1234567), ("2e-3", 0.002)],
)
def test_numbers_read_in_any_locale(text, value):
    assert number(text) == value
