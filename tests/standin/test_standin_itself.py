"""The stand-in GPUs under an unguarded program."""

import pytest
from support.jobs import PROGRAMS

pytestmark = pytest.mark.standin


def test_the_standin_has_the_habits_that_other_tests_rely_on(jobs, gpus):
    job = jobs.run(PROGRAMS / "devices" / "standin_habits.py", 3, mode="bare", env=gpus(3))
    assert (job.status, job.results) == (0, ["passed"] * 3)
