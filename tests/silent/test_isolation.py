"""The checks of training leave the script alone, and a fault in one leaves the others alone."""

from support.versions import needs_torch


def test_a_fault_turns_off_one_check_on_one_rank_and_causes_no_finding(jobs):
    job = jobs.run(
        """
        from ddpguard._capture.core.state import guard
        from ddpguard._capture.training import assert_same, finiteness, hooks, optimizers, samplers, timing, unowned, weights
        import ddpguard

        def fail(*_):
            raise ValueError("math domain error")

        rank = start()
        if rank == 2:
            weights.WeightHistory.sample = finiteness.Losses.note = timing.Stopwatch.after_reduction = fail
            samplers.Samplers.after_backward = assert_same.AssertedValues.add = hooks._note_load = unowned.find = fail
        if rank == 1:
            optimizers.describe = fail
        model, optimizer = build()
        model.load_state_dict(model.state_dict())
        data = torch.randn(120, 4, generator=torch.Generator().manual_seed(0))
        for _ in torch.utils.data.DataLoader(data, 4, sampler=torch.utils.data.DistributedSampler(data)):
            ddpguard.assert_same(size=3)
            torch.manual_seed(guard.recorder.step)
            step(model, optimizer)
        say(f"rank {rank} lists {len(guard.status.unchecked)}")
        """,
        3,
    )
    job.warning("duplicate-data", [0, 1, 2])
    assert all(f"rank {n} lists {count}" in job.output for n, count in enumerate([0, 1, 7]))
    assert "turned itself off" not in job.output


def test_a_fault_in_posting_leaves_the_rest_of_the_guard_on(jobs):
    job = jobs.run(
        """
        from ddpguard._capture.training import state
        rank = start()
        model, optimizer = build()
        if rank:
            state.State._snapshot = None
        for _ in range(4):
            step(model, optimizer)
        state.current().publish(at_once=True)
        dist.all_reduce(torch.ones(1 + rank))  # here
        """
    )
    job.verdict("collective-mismatch")
    assert job.output.count("the checking for silent failures is off") >= 1


def test_what_is_skipped_by_design_is_listed(jobs):
    job = jobs.run(
        """
        import ddpguard
        from ddpguard._capture.core.state import guard
        start()
        models = [build() for _ in range(5)]
        ddpguard.assert_same(**{f"name{n}": n for n in range(33)})
        say(f"LISTED {guard.status.unchecked}")
        """
    )
    listed = next(line for line in job.output.splitlines() if line.startswith("LISTED"))
    assert "latest 4 DDP wrappers" in listed and "'name32' is not checked" in listed


@needs_torch(2, 1)
def test_the_scripts_modes_generators_and_tensors_are_left_alone(jobs):
    source = """
        import weakref
        from torch.utils._python_dispatch import TorchDispatchMode

        class Counting(TorchDispatchMode):
            count = 0

            def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
                self.count += 1
                return operator(*args, **(kwargs or {}))

        start()
        torch.use_deterministic_algorithms(True)
        torch.set_default_dtype(torch.float64)
        model, optimizer = build()
        with Counting() as counting, torch.autograd.detect_anomaly(check_nan=False):
            for batch in torch.utils.data.DataLoader(torch.randn(40, 4), 4):
                loss = model(batch).sum()
                with torch.device("meta"):
                    loss.backward()
                optimizer.step()
        kept, batch, loss = weakref.ref(batch), None, None
        with torch.inference_mode():
            dist.destroy_process_group()
        result(torch.tensor([counting.count, kept() is None]), torch.rand(2), *model.parameters())
    """
    bare, job = jobs.run(source, mode="bare"), jobs.run(source)
    assert job.results == bare.results != []
    assert job.report().findings == [] and "is off" not in job.output


def test_weights_that_are_averaged_late_are_seen_to_be_equal(jobs):
    job = jobs.run(
        """
        from ddpguard._capture.training import state
        start()
        model, optimizer = build()
        for number in range(160):
            step(model.module, optimizer)
            for parameter in model.parameters() if number == 150 else ():
                dist.all_reduce(parameter.data.div_(2))
        (followed,) = state.current().models.values()
        result(torch.tensor([s.total for s in followed.weights()[0].samples if s.alone == 151][0]))
        """
    )
    assert len(job.results) == 2 and len(set(job.results)) == 1
