"""The checks beside compilers, scalers and frameworks; `--strict`; and `assert_same`."""

import pytest
from support.jobs import PROGRAMS
from support.versions import needs_package, needs_torch

import ddpguard

HERE = PROGRAMS / "silent"


def codes(job):
    return sorted((finding.code, finding.culprit_ranks) for finding in job.report().findings)


@pytest.mark.slow
@needs_torch(2, 3)
def test_under_compile_and_mixed_precision_only_the_real_fault_is_found(jobs):
    bare, job = (
        jobs.run(HERE / "compiled_and_scaled.py", mode="bare"),
        jobs.run(HERE / "compiled_and_scaled.py"),
    )
    job.warning("replicas-diverged", [0, 1], "0.05")
    assert job.results == bare.results != []


def test_strict_stops_the_job(jobs):
    jobs.run(HERE / "same_data_for_ever.py", flags=["--strict"]).verdict("duplicate-data", [0, 1])


@pytest.mark.slow
@needs_package("lightning")
def test_lightning_with_accumulation_and_bfloat16(jobs):
    job = jobs.run(HERE / "lightning_accumulates.py", launcher="python")
    assert codes(job) == [("duplicate-data", [0, 1]), ("non-finite", [1])]
    assert "loss of step 21" in job.output and job.status == 0


@pytest.mark.slow
@needs_package("accelerate")
def test_accelerate_with_a_scheduler_on_the_main_process(jobs):
    job = jobs.run(HERE / "accelerate_schedules.py")
    job.warning("replicas-diverged", [0, 1], "lr is 0.05 on rank 0, 0.1 on rank 1")


def test_assert_same_shows_who_differs_and_how_and_stops_the_job(jobs):
    job = jobs.run(HERE / "values_differ.py", 3, "bare")
    job.verdict(
        "values-differ",
        [1],
        "config.optimizer['lr'] is 0.2 on rank 1, 0.1 on ranks 0, 2",
        "config.table is float32[3, 2] with mean 1.1667",
    )


def test_assert_same_needs_a_value():
    with pytest.raises(TypeError, match="keyword"):
        ddpguard.assert_same()
