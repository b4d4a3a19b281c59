"""Folders and archives: every log in them is read, within stated limits, and nothing is written."""

import gzip
import io
import os
import tarfile
import zipfile

import pytest
from tool_logs import REGISTERS, observer, vocabulary

from seatrial.core.errors import UsageError
from seatrial.logs import sources
from seatrial.logs.sources import find_inputs
from seatrial.logs.triage import triage

FAILING = f"loading\n{REGISTERS}\n".encode()


def zipped(members, method=zipfile.ZIP_DEFLATED):
    held = io.BytesIO()
    with zipfile.ZipFile(held, "w", method) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return held.getvalue()


def tarred(members, **options):
    held = io.BytesIO()
    with tarfile.open(fileobj=held, mode="w:gz", **options) as archive:
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return held.getvalue()


@pytest.fixture
def triaged(tmp_path, monkeypatch):
    """Writes the files and reads their folder. Its `records` outlast an error."""
    monkeypatch.chdir(tmp_path)

    def run(files):
        for name, data in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_bytes(data)
        triage(find_inputs(["."]), vocabulary(), run.records.append)
        return [(record.details["source"], record.cause or record.kind) for record in run.records]

    run.records = []
    return run


def test_archives_are_told_by_their_bytes_and_read_inside_one_another(triaged, tmp_path):
    inner = zipped({"../../run.log": FAILING, "__MACOSX/._run.log": b"\0\5"})
    files = {
        "a.log": gzip.compress(FAILING),
        "b.bin": zipped({"farm/artifacts.zip": inner, "farm/ok.gz": gzip.compress(observer().encode())}),
        "sub/c.tgz": tarred({"x.log": FAILING, "y.txt": b"hello"}),
    }
    assert triaged(files) == [
        ("a.log", "registers"),
        ("b.bin/farm/artifacts.zip/../../run.log", "registers"),
        ("b.bin/farm/ok.gz", "llm"),
        ("sub/c.tgz/x.log", "registers"),
        ("sub/c.tgz/y.txt", "not_recognised"),
    ]
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["a.log", "b.bin", "c.tgz", "sub"]


def test_pipes_and_loops_in_a_folder_are_passed_over(triaged, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "loop").symlink_to(tmp_path)
    assert triaged({"a.log": FAILING}) == [("a.log", "registers")]


def test_programs_and_a_runs_own_files_are_not_read_as_logs(triaged):
    files = {"bench": b"\x7fELF\2\0" + FAILING, "run/run.json": b"{}", "run/results.jsonl": FAILING}
    assert triaged(files | {"run/logs/command.log": FAILING}) == [
        ("bench", "not_recognised"),
        ("run/logs/command.log", "registers"),
    ]


def test_a_cut_gzip_is_read_up_to_the_cut_and_the_other_files_too(triaged):
    packed = gzip.compress(FAILING + os.urandom(100_000).hex().encode())
    with pytest.raises(UsageError, match=r"a\.gz is cut off"):
        triaged({"a.gz": packed[:50_000], "b.log": observer().encode()})
    assert [record.cause or record.kind for record in triaged.records] == ["registers", "llm"]


def nested(data, depth):
    return nested(gzip.compress(data), depth - 1) if depth else data


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (lambda: gzip.compress(b"a" * (4 << 20)), "over 500 times its size"),
        (lambda: zipped({"a": b"a" * (4 << 20)}), "over 500 times its size"),
        (lambda: zipped({f"{index}": b"" for index in range(21)}), "over 20 files"),
        (lambda: tarred({f"{index}": b"" for index in range(21)}), "over 20 files"),
        (lambda: zipped({"n" * 40_000 + str(index): b"" for index in range(3)}), "its directory is over"),
        (lambda: tarred({"n" * 200_000: b""}), "a header is over"),
        (lambda: gzip.compress(zipped({"a": os.urandom(200_000)})), "holds a zip of over"),
        (lambda: nested(FAILING, 5), "over 4 deep"),
        (lambda: zipped({"a": FAILING}, zipfile.ZIP_BZIP2), "another method"),
        (lambda: zipped({"a": FAILING})[:-30], "cannot read"),
        (lambda: zipped({}), "holds no files"),
        (lambda: b"\xfd7zXZ\0rest", "xz format"),
    ],
)
def test_an_archive_past_a_limit_is_refused_with_that_limit(triaged, monkeypatch, make, problem):
    lowered = {"RATIO_AFTER_BYTES": 1 << 20, "MOST_MEMBERS": 20, "LARGEST_INDEX": 100_000}
    for name, value in (lowered | {"LARGEST_ZIP_IN_MEMORY": 100_000}).items():
        monkeypatch.setattr(sources, name, value)
    with pytest.raises(UsageError, match=problem):
        triaged({"archive": make()})


@pytest.mark.parametrize("pack", [zipped, tarred, lambda members: gzip.compress(members["a.log"])])
def test_damage_to_any_byte_of_an_archive_is_an_error_of_input_at_worst(tmp_path, pack):
    data, path, refused = pack({"a.log": FAILING}), tmp_path / "archive", 0
    for position in range(len(data)):
        for damaged in (data[:position], data[:position] + bytes([data[position] ^ 0xFF]) + data[position + 1 :]):
            path.write_bytes(damaged)
            try:
                triage([path], vocabulary(), lambda record: None)
            except UsageError:
                refused += 1
    assert refused > len(data)
