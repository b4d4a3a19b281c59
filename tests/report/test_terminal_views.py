"""What a terminal says of a run agrees with its report and its exit status."""

import pytest
from stored_runs import bench, check

from seatrial.core.record import BUDGET
from seatrial.report.changes import FailuresView
from seatrial.report.tables import SupportMatrix
from seatrial.results.tally import Tally


@pytest.mark.parametrize(("status", "cell"), [("pass", "ok"), ("wrong", "FAIL"), ("crash", "FAIL")])
def test_an_op_that_failed_while_it_was_timed_is_not_shown_as_supported(status, cell):
    matrix = SupportMatrix()
    for record in (check(), bench(100, status=status)):
        matrix.add(record)
    assert matrix.table()[1][-1] == ["linear", cell.rjust(4)]


@pytest.mark.parametrize(
    ("records", "verdict"),
    [
        ([check()], "No failures"),
        ([check("regression")], "1 regression"),
        ([check("regression"), check("wrong")], "2 failures"),
        ([check(), check("skipped", cause=BUDGET)], "Cut short"),
    ],
)
def test_the_last_line_of_a_merged_run_gives_its_verdict(capsys, records, verdict):
    view, tally = FailuresView(json=False), Tally()
    for record in records:
        view.add(record)
        tally.add(record)
    view.finish(tally, complete=True)
    assert capsys.readouterr().out.splitlines()[-1].startswith(f"{verdict}: ")
