from types import SimpleNamespace

import numpy as np
import pytest

from planforge.cli.terminal import Terminal
from planforge.reports.pace import Pace, duration
from planforge.resources.store import RunLog
from planforge.runtime.samples import count_samples, write_samples


def told(*reports):
    """Each report is the time, how much is done, and the total."""
    pace = Pace(iter(moment for moment, _, _ in reports).__next__)
    return [str(pace.advance("task", done, total)) for _, done, total in reports]


def test_the_time_left_follows_from_the_pace_so_far():
    assert told((100, 1, 61), (100.1, 2, 61), (120, 11, 61), (220, 61, 61)) == [
        "1 of 61",
        "2 of 61",
        "11 of 61, about 2 min left",
        "61 of 61",
    ]


def test_a_total_may_be_revised_or_unknown():
    assert told((0, 0, None), (10, 5, None), (20, 10, 20), (20, 10, 40), (30, 15, 12))[1:] == [
        "5",
        "10 of 20, about 20 s left",
        "10 of 40, about 60 s left",
        "15 of 12",
    ]


@pytest.mark.parametrize("last", [4, 10])
def test_a_task_that_starts_again_is_timed_afresh(last):
    assert told((0, 0, 10), (5, last, 10), (500, 1, 10), (502, 2, 10))[-1] == "2 of 10, about 16 s left"


def test_durations_are_rounded_as_people_say_them():
    assert list(map(duration, (0.2, 89, 90, 3590, 8000))) == [
        "1 s",
        "89 s",
        "2 min",
        "1 h 0 min",
        "2 h 13 min",
    ]


def test_a_plain_log_and_dagsters_both_give_the_time_left(monkeypatch, capsys):
    clock, logged = SimpleNamespace(now=0), []
    fake_time = SimpleNamespace(monotonic=lambda: clock.now)
    for module in (Terminal.__module__, RunLog.__module__, Pace.__module__):
        monkeypatch.setattr(f"{module}.time", fake_time)
    context = SimpleNamespace(log=SimpleNamespace(info=logged.append))
    reporter = RunLog(context, Terminal()).reporter("net")
    for done in (0, 1):
        clock.now = 20 * done
        reporter.progress("comparing", done, 4)
    assert logged == ["comparing: 1 of 4, about 60 s left"]
    assert capsys.readouterr().err == "net: comparing: 1 of 4, about 60 s left\n"


def test_a_worker_counts_its_samples_for_a_total(tmp_path):
    feeds = [{"a": np.full((count, 3), 10, np.uint8), "b": np.zeros(2)} for count in range(3)]
    write_samples(tmp_path / "samples", feeds)
    assert count_samples(tmp_path / "samples") == 3
