"""How the report copes with parts that fail. ``.ci/other-torch`` rehearses the whole of it."""

import sys
import time

import psutil
import pytest

from benchmarks.gpu_report import ROOT, Report, run_part

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the report needs Linux")
HANGS = "import subprocess as s, time; print(s.Popen(['sleep', '99']).pid); time.sleep(99)"


def test_parts_that_fail_or_hang_are_reported_and_leave_no_process(tmp_path):
    report = Report(tmp_path / "report.md", "cpu", tmp_path)
    crashed = run_part(["-c", "import os; raise SystemExit(os.getcwd() + '/x.py broke')"], time.monotonic() + 60)
    hung = run_part(["-c", HANGS], time.monotonic() + 3)
    for title, outcome in {"a": crashed, "b": hung, "c": run_part(["-c", "pass"], time.monotonic())}.items():
        report.add(title, outcome, "", outcome.log)
    text = (tmp_path / "report.md").read_text()
    for expected in ("| a | failed with exit status 1", "| b | stopped at its", "| c | not run", "    ./x.py broke"):
        assert expected in text
    assert str(ROOT) not in text
    time.sleep(0.5)
    assert not psutil.pid_exists(child := int(hung.out)) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE
