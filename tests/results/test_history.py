"""Trends and change points over a folder of runs."""

import sys

import numpy as np
import pytest
from stored_runs import bench, check, printed, seatrial, store

from seatrial.core.errors import UsageError
from seatrial.core.record import Status
from seatrial.results.compare.verdicts import Rules
from seatrial.results.history import History, change_points


def noisy(levels, seed=0, noise=0.03):
    return np.array(levels) * np.exp(np.random.default_rng(seed).normal(0, noise, len(levels)))


def store_series(folder, runs):
    """The folders' names sort against their dates."""
    return [
        store(folder / f"run{999 - day}", records, started=f"2030-01-{day + 1:02}T00:00:00+00:00", commit=f"c{day}")
        for day, records in enumerate(runs)
    ]


def trends(folder, runs, fail_within=0):
    history = History(Rules(), fail_within)
    for run in store_series(folder, runs):
        history.add(run)
    return list(history.trends())


def test_steps_are_found_where_they_are():
    assert change_points(noisy([100] * 40 + [125] * 30 + [100] * 30), 5) == [40, 70]


@pytest.mark.parametrize("length", [8, 30, 300])
def test_noise_and_spikes_are_seldom_steps(length):
    def series(seed):
        values = noisy([100] * length, seed, noise=0.05)
        values[seed % length] *= 3
        return values

    assert sum(bool(change_points(series(seed), 5)) for seed in range(200)) <= 8


def test_a_step_under_the_threshold_is_dropped():
    values = noisy([100] * 50 + [103] * 50, noise=0.002)
    assert (change_points(values, 5), change_points(values, 2)) == ([], [50])


def test_a_step_is_found_in_values_with_no_noise():
    assert change_points([100] * 3 + [200] * 3, 5) == [3]


def test_a_new_clock_or_device_starts_a_new_series(tmp_path):
    runs = [[bench(100)]] * 6 + [[bench(300, device="other")]] * 6 + [[bench(10, clock="events")]] * 6
    assert {tuple(record.details["trend"]["levels"]) for record in trends(tmp_path, runs)} == {(100,), (300,), (10,)}


def test_warm_and_cold_timings_of_one_run_are_two_series(tmp_path):
    runs = [[check(), bench(time), check(), bench(5000, cache="cold")] for time in [100] * 4 + [150] * 4]
    assert [record.details["trend"]["levels"] for record in trends(tmp_path, runs)] == [[100, 150], [5000]]


def test_a_verdict_that_changed_names_its_commit(tmp_path):
    (record,) = trends(tmp_path, [[check()]] * 3 + [[check("skipped")]] + [[check("crash")]] * 2)
    assert record.status is Status.WARNING
    assert "from pass to crash at commit c4 (after c2)" in record.message


@pytest.mark.parametrize(("fail_within", "status"), [(0, "warning"), (3, "warning"), (4, "regression")])
def test_only_a_recent_step_fails(tmp_path, fail_within, status):
    (record,) = trends(tmp_path, [[bench(time)] for time in [100] * 8 + [150] * 4], fail_within)
    assert record.status == status


def test_a_slowdown_that_was_mended_passes(tmp_path):
    (record,) = trends(tmp_path, [[bench(time)] for time in [100] * 5 + [150] * 5 + [100] * 5])
    assert (record.status, len(record.details["trend"]["steps"])) == (Status.PASS, 2)


@pytest.mark.parametrize("slow_runs", [1, 2])
def test_a_slowdown_too_young_to_be_a_step_is_not_passed(tmp_path, slow_runs):
    (record,) = trends(tmp_path, [[bench(time)] for time in noisy([100] * 9 + [200] * slow_runs).tolist()])
    assert (record.status, record.cause) == (Status.UNKNOWN, "unconfirmed")


def test_too_few_runs_are_unknown(tmp_path):
    (record,) = trends(tmp_path, [[bench(100)], [bench(200)]])
    assert (record.status, record.cause) == (Status.UNKNOWN, "too_few_runs")


def test_the_command_orders_runs_by_date_and_outlives_a_damaged_one(tmp_path):
    runs = store_series(tmp_path / "runs", [[bench(time)] for time in noisy([100] * 10 + [140] * 10).tolist()])
    runs[2].results.write_text("not json\n")
    done = seatrial("history", "runs", "--json", "--out", "runs/trend", cwd=tmp_path)
    damaged, trend = printed(done)
    assert (done.returncode, damaged.cause) == (0, "unreadable_run")
    assert "at commit c10 (after c9)" in trend.message
    assert 'class="spark' in (tmp_path / "runs/trend/report.html").read_text()
    assert seatrial("history", "absent", cwd=tmp_path).returncode == 2


def test_a_recent_step_fails_though_other_shards_lie_between_its_runs(tmp_path):
    runs = [run for time in [100] * 8 + [150] * 3 for run in ([bench(time)], [bench(5, "linear:m=2")])]
    assert [record.status for record in trends(tmp_path, runs, fail_within=3)] == ["regression", "pass"]


@pytest.mark.parametrize(("absent", "verdict"), [(1, ("unknown", "vanished")), (10, ("skipped", "retired"))])
@pytest.mark.parametrize("result", [check(), bench(100)])
def test_a_case_that_has_stopped_running_is_not_passed(tmp_path, result, absent, verdict):
    (record,) = trends(tmp_path, [[result]] * 6 + [[check("skipped")]] * absent)
    assert (record.status, record.cause) == verdict


def test_cases_that_are_only_checked_are_judged_too(tmp_path):
    assert [record.status for record in trends(tmp_path, [[check()]] * 2)] == ["pass"]


@pytest.mark.parametrize("last", [[check("crash")], [check(), check("wrong", details={"known_failure": "listed"})]])
def test_only_a_new_failure_of_a_case_that_passed_is_a_regression(tmp_path, last):
    (record,) = trends(tmp_path, [[check("wrong")], *([record] for record in last)], fail_within=3)
    assert record.status is Status.WARNING


@pytest.mark.parametrize(("version", "advice"), [((3, 13), "pip install ruptures"), ((3, 14), "under 3.11 to 3.13")])
def test_without_ruptures_it_says_what_to_do(monkeypatch, version, advice):
    with monkeypatch.context() as patch, pytest.raises(UsageError, match=advice):
        patch.setitem(sys.modules, "ruptures", None)
        patch.setattr(sys, "version_info", version)
        History(Rules())
