"""Ranks that disagree on their DDP model or its steps, in real processes."""

import pytest
from support.jobs import PROGRAMS

HERE = PROGRAMS / "mismatches"


def test_evaluating_through_the_wrapper_names_the_buffers(jobs):
    job = jobs.run(HERE / "evaluates_through_ddp.py")
    job.verdict("collective-mismatch", [0], "buffers", "model.module")


def test_the_layer_that_made_the_call_is_named_among_like_layers(jobs):
    jobs.run(HERE / "one_layer_skips.py", 3).verdict("collective-mismatch", [1], "3 (Sync)")


@pytest.mark.parametrize("ending", ["barrier", "destroy", "nothing"])
def test_fewer_batches_are_uneven_steps(jobs, ending):
    job = jobs.run(HERE / "fewer_batches.py", 3, env={"TEST_VARIANT": ending})
    job.verdict("uneven-steps", [1], "rank 1: 4", "ranks 0, 2: 5")


def test_a_skipped_backward_pass_is_named(jobs):
    job = jobs.run(HERE / "skips_backward.py")
    job.verdict("collective-mismatch", [1], "skipped the backward pass of step 5")


@pytest.mark.parametrize(("who", "culprits"), [("one_rank", [1]), ("all_ranks", None)])
def test_unused_parameters_are_named(jobs, who, culprits):
    job = jobs.run(HERE / "unused_parameters.py", env={"TEST_VARIANT": who})
    job.verdict(
        "unused-parameters", culprits, "extra.weight", "extra.bias", "find_unused_parameters"
    )


@pytest.mark.parametrize(
    ("change", "mention"),
    [("extra_layer", "head.weight"), ("reversed", "order"), ("extra_buffer", "a.mean")],
)
def test_different_models_are_named(jobs, change, mention):
    job = jobs.run(HERE / "models_differ.py", 3, env={"TEST_VARIANT": change})
    job.verdict("model-mismatch", [2], mention)
