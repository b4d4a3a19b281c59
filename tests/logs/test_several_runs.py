"""A file that holds several runs, and a program that gets over a failure."""

import sys

import pytest
from tool_logs import EVERY_TOOL, REGISTERS, case, findings, observer, of_kind, parsed, read, seatrial

OOM = "CUDA out of memory. Tried to allocate 2.00 GiB.\n"
TRACEBACK = 'Traceback (most recent call last):\n  File "a.py", line 1, in <module>\ntorch.OutOfMemoryError: '
OPS = "Testing 1 devices\nBackend 1/1: CUDA0\n  ADD(type=f32,n=1): OK\n"
TABLE = "| model | size | params | backend | test | t/s |\n| a | 1 GiB | 1 B | CUDA | tg128 | 9.00 ± 0.10 |\n"
BUILD = "build: 80a02aa8 (4878)\n"
BANNER = "ggml_cuda_init: found 1 CUDA devices:\n"
ILLEGAL = "CUDA error: an illegal memory access was encountered\n"
SUITE = "Test Suite 'All tests' started at 2030-01-01 00:00:00.000.\n"
NEXT = "==> next.log <==\n"


def places(log):
    return [(record.cause, record.details["line"]) for record in of_kind(read(log), "finding")]


@pytest.mark.parametrize(
    ("log", "expected"),
    [
        (TABLE.partition("\n")[0] + "\n" + ILLEGAL, [("illegal_address", 2)]),
        ("Testing 1 devices\n" + ILLEGAL, [("illegal_address", 2)]),
        (OPS + TABLE + ILLEGAL, [("interrupted", 3), ("illegal_address", 6)]),
        (BANNER + TABLE + BANNER + ILLEGAL, [("interrupted", 3), ("illegal_address", 5)]),
        (TABLE + "##[group]Run ./b\n" + REGISTERS, [("interrupted", 2), ("registers", 4)]),
        (TABLE + ILLEGAL + OPS, [("illegal_address", 3), ("interrupted", 6)]),
        (BANNER + TABLE + ILLEGAL + BANNER + TABLE + BUILD, [("illegal_address", 4)]),
        (SUITE + case("a", "passed") + SUITE + "** TEST SUCCEEDED **\n", [("interrupted", 2)]),
        (ILLEGAL + OPS + "  1/2 tests passed\n0/1 backends passed\n", [("illegal_address", 1), ("unknown", 5)]),
        (ILLEGAL + NEXT + "Aborted\n", [("illegal_address", 1), ("unknown", 3)]),
        ("Aborted\nSegmentation fault\n", [("unknown", 1), ("unknown", 2)]),
        (case("a", "passed") + NEXT + "Executed 0 tests, with 0 failures\n", [("nothing_ran", 3)]),
    ],
)
def test_each_run_has_its_own_finding_in_its_own_place(log, expected):
    assert places(log) == expected


def test_logs_that_are_joined_give_the_results_that_they_give_apart():
    def results(log):
        return [
            (r.kind, r.status, r.backend, r.device, r.case) for r in read(log) if r.kind in ("check", "bench", "llm")
        ]

    assert results(NEXT.join(EVERY_TOOL.values())) == [one for log in EVERY_TOOL.values() for one in results(log)]


def test_one_run_without_a_gpu_does_not_move_the_next_to_the_cpu():
    log = "ggml_cuda_init: failed to initialize CUDA: no device\n" + TABLE + BUILD + TABLE + BUILD
    assert [record.backend for record in of_kind(read(log), "llm")] == ["ggml:CPU", "ggml:CUDA"]


@pytest.mark.parametrize(
    "log",
    [
        OOM + observer(),
        (OOM + "step\n" * 300) * 2 + "Done.\n",
        TRACEBACK + OOM + "Retrying with smaller batch size: 4\n",
        "CUDA out of memory, retrying with 4 rows\n",
    ],
)
def test_running_out_of_memory_is_a_warning_where_the_program_went_on(log):
    assert findings(log) == [("warning", "out_of_memory")]


@pytest.mark.parametrize(
    "log",
    [
        observer() + OOM,
        TRACEBACK + OOM + observer() + "Done.\n",
        OOM + "Aborted\n" + observer(),
        OOM + NEXT + observer(),
        OOM + TABLE + BUILD,
        OOM + "Retrying with batch 4\n" + TRACEBACK + OOM,
        ILLEGAL + "Retrying with batch 4\nDone.\n",
    ],
)
def test_it_stays_a_failure_where_nothing_shows_that(log):
    assert read(log)[-1].kind == "finding" and findings(log)[0][0] in ("oom", "crash")


@pytest.mark.parametrize(("code", "status"), [(0, "warning"), (1, "oom")])
def test_a_watched_commands_exit_says_whether_it_recovered(tmp_path, code, status):
    done = seatrial("watch", "--json", "--", sys.executable, "-c", f"print({OOM!r}); exit({code})", cwd=tmp_path)
    assert (done.returncode, [record.status for record in parsed(done.stdout)]) == (code, [status])
