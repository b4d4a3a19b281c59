"""Shards join into one run, and a missing one is never passed over."""

from stored_runs import check, seatrial, store

from seatrial.core.record import Record, Status
from seatrial.results.folder import Run
from seatrial.results.merge import file_in, find_runs, gaps

DEVICE = Record(kind="device", backend="numpy", device="cpu", status=Status.PASS)


def shard(folder, index, *records, commit="abc"):
    return store(folder / f"shards/{index}", [DEVICE, *records], request={"shard": [index, 3]}, commit=commit)


def test_shards_merge_with_their_files(tmp_path):
    for index in (1, 2, 3):
        run = shard(tmp_path, index, check("wrong", f"linear:m={index}", details={"repro": "repro.py"}))
        (run.path / "repro.py").write_text(f"shard {index}")
    assert seatrial("merge", "shards", "shards/1", "--out", "all", cwd=tmp_path).returncode == 1
    whole = Run(tmp_path / "all")
    device, *checks = whole.records()
    assert (device.kind, whole.info.commit) == ("device", "abc")
    assert [file_in(whole, record.details["repro"]).read_text() for record in checks] == [f"shard {i}" for i in "123"]


def test_a_missing_shard_is_not_green(tmp_path):
    shard(tmp_path, 1, check())
    assert seatrial("merge", "shards", "--out", "all", cwd=tmp_path).returncode == 3
    assert "Shard 2/3 is missing" in (tmp_path / "all/report.html").read_text()


def test_runs_of_different_commits_do_not_merge(tmp_path):
    shard(tmp_path, 1, check())
    shard(tmp_path, 2, check(), commit="def")
    done = seatrial("merge", "shards", cwd=tmp_path)
    assert done.returncode == 2 and "2 commits" in done.stderr


def test_a_record_cannot_name_a_file_outside_its_run(tmp_path):
    run = shard(tmp_path, 1)
    outside = tmp_path / "outside.txt"
    outside.write_text("private")
    (run.path / "link").symlink_to(outside)
    assert [file_in(run, name) for name in ("../../outside.txt", str(outside), "link", "a\0b", 7)] == [None] * 5


def test_a_merged_run_and_its_parts_count_once_and_a_late_shard_completes_it(tmp_path):
    for index in (1, 2):
        shard(tmp_path, index, check(case=f"linear:m={index}"))
    seatrial("merge", "shards", "--out", "shards/early", cwd=tmp_path)
    late = shard(tmp_path, 3, check(case="linear:m=3"))
    for paths in ([tmp_path / "shards"], [tmp_path / "shards/early", tmp_path / "shards/1", late.path]):
        runs = find_runs(paths)
        assert sorted(r.case for run in runs for r in run.records() if r.case) == [f"linear:m={i}" for i in "123"]
        assert gaps(runs) == []


def test_a_merge_of_a_merged_run_counts_once_beside_its_shards(tmp_path):
    for index in (1, 2, 3):
        shard(tmp_path, index, check(case=f"linear:m={index}"))
    seatrial("merge", "shards/1", "shards/2", "--out", "early", cwd=tmp_path)
    seatrial("merge", "early", "shards/3", "--out", "all", cwd=tmp_path)
    for names in (["all", "shards"], ["all", "shards/1"], ["all", "early", "shards/3"]):
        runs = find_runs(tmp_path / name for name in names)
        assert sorted(r.case for run in runs for r in run.records() if r.case) == [f"linear:m={i}" for i in "123"]
