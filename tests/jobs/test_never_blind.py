"""One thing that goes wrong does not hide the next."""

import pytest
from support.jobs import PROGRAMS
from support.versions import needs_torch

HERE = PROGRAMS / "blind"


@pytest.mark.parametrize("variant", ["caught_timeout", "toggled", "broken_lines"])
def test_a_mismatch_is_found_after(jobs, variant):
    job = jobs.run(HERE / "after_a_fault.py", env={"TEST_VARIANT": variant})
    job.verdict("collective-mismatch")
    is_listed = any("each call's line is off" in line for line in job.report().unchecked)
    assert is_listed == (variant == "broken_lines")


@needs_torch(2, 4)
def test_a_functional_collective_that_blocks_stays_a_wait(jobs):
    options = {"flags": ["--timeout=5"], "env": {"TORCH_DISTRIBUTED_DEBUG": "DETAIL"}}
    jobs.run(HERE / "blocks_in_a_functional_collective.py", **options).verdict("rank-stalled", [1])


def test_a_rebuilt_model_does_not_inherit_a_name(jobs):
    jobs.run(HERE / "rebuilds_its_model.py").verdict("collective-mismatch", None, "last (Synced)")
