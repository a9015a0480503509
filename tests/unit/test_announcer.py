"""Which verdicts the monitor prints, with a clock that the test sets."""

import pytest

from ddpguard._diagnose.verdict import Verdict, as_warning, new_finding
from ddpguard._monitor.journal import Journal
from ddpguard._monitor.publisher import Publisher
from ddpguard._record import events
from ddpguard._report.build.attempts import Attempt


def warning(code, *culprits):
    return as_warning(new_finding(code, "summary", culprits, [], [], "fix"))


def suspicion():
    return Verdict(warning("rank-died", 1).finding, is_transient=True, is_suspicion=True)


@pytest.fixture
def publisher(tmp_path):
    return Publisher(Journal(str(tmp_path)))


@pytest.fixture
def standing(tmp_path):
    def read():
        findings = Attempt([], events.EventReader(str(tmp_path)).new_events(), None).findings
        return [(finding.severity, finding.culprit_ranks) for finding in findings]

    return read


def test_each_new_straggler_is_announced_once(publisher, standing):
    for now, ranks in [(0, [1]), (1, [1]), (20, [1, 7]), (21, [7]), (4000, [7]), (9000, [7])]:
        publisher.announce([warning("straggler", rank) for rank in ranks], now)
    assert [ranks for _, ranks in standing()] == [[1], [7], [7], [7]]


def test_one_fault_of_many_groups_or_more_and_more_ranks_is_one_warning(publisher, standing):
    publisher.announce([warning("duplicate-data", n, n + 1) for n in range(0, 64, 2)], 0)
    publisher.announce([warning("duplicate-data", n, n + 1) for n in range(0, 64, 2)], 100)
    publisher.announce([warning("device-memory-low", 0)], 100)
    publisher.announce([warning("device-memory-low", 0, 1)], 101)
    assert len(standing()) == 2


def test_a_warning_that_proves_untrue_is_withdrawn_in_one_line(publisher, standing, capsys):
    publisher.announce([warning("replicas-diverged", 0, 1)], 0)
    publisher.withdraw(lambda _: "")
    assert len(standing()) == 1 and capsys.readouterr()
    publisher.withdraw(lambda _: "they are equal again")
    publisher.withdraw(lambda _: "they are equal again")
    line = "ddpguard: the warning `replicas-diverged` is withdrawn: they are equal again\n"
    assert (standing(), capsys.readouterr().err) == ([], line)


def test_a_job_that_fails_at_once_gets_only_the_error(publisher, standing):
    publisher.announce([suspicion()], 0)
    publisher.announce([Verdict(new_finding("rank-died", "summary", [1], [], [], "fix"))], 0.5)
    publisher.close_suspicion(10, is_over=True)
    assert standing() == [("error", [1])]


def test_a_fault_that_is_caught_again_and_again_is_announced_once(publisher, standing, capsys):
    for now in range(0, 50, 10):
        publisher.announce([suspicion()], now)
        publisher.close_suspicion(now + 1, is_over=False)
    assert standing() == [("warning", [1])]
    assert capsys.readouterr().err.count("the script handled") == 1
