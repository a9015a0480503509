"""A long job, whose backward passes are skimmed, is guarded as well as a short one."""

import pytest


def test_a_job_that_changes_its_habits_stays_quiet_and_unchanged(jobs):
    jobs.run_healthy(
        """
        import weakref
        from torch.utils.checkpoint import checkpoint

        rank = start()
        model, optimizer = build()

        def lets_go_of_batch_and_loss():
            batch = torch.randn(4, 4)
            loss = model(batch).sum()
            loss.backward()
            known = [weakref.ref(batch), weakref.ref(loss)]
            del batch, loss
            assert [each() for each in known] == [None, None]

        def accumulates():
            with model.no_sync():
                model(torch.randn(4, 4)).sum().backward()
            model(torch.randn(4, 4)).sum().backward()

        def has_a_pass_of_its_own_in_between():
            loss = model(torch.randn(4, 4)).sum()
            torch.ones(1, requires_grad=True).sum().backward()
            loss.backward()

        def reduces_in_a_nested_pass():
            net = model.module
            net.forward = lambda x: checkpoint(lambda x: nn.Sequential.forward(net, x), x, use_reentrant=True)
            model(torch.randn(4, 4, requires_grad=True)).sum().backward()
            del net.forward

        def trains_in_another_thread():
            thread = threading.Thread(target=step, args=(model, optimizer))
            thread.start()
            thread.join()

        def has_uneven_inputs():
            with model.join():
                for _ in range(1 + 2 * rank):
                    step(model, optimizer)

        def trains_another_model():
            step(*build())

        def lacks_a_routine():
            guard = sys.modules.get("ddpguard._capture.guard")
            return guard and guard.guard.recorder.routine is None

        for habit in (
            lets_go_of_batch_and_loss, accumulates, has_a_pass_of_its_own_in_between,
            reduces_in_a_nested_pass, trains_in_another_thread, has_uneven_inputs, trains_another_model,
        ):
            for _ in range(1030 if habit is lets_go_of_batch_and_loss else 128):
                step(model, optimizer)
            assert not lacks_a_routine(), habit
            habit()
        result(*model.parameters())
        """
    )


FAULTS = {
    "collective-mismatch": "dist.all_reduce(torch.ones(1)) if rank == 2 else None  # here",
    "unused-parameters": "if rank == 2: model.module[2].forward = lambda x: x",
    "rank-died": "os.kill(os.getpid(), signal.SIGKILL) if rank == 2 else None",
}


@pytest.mark.parametrize("code", FAULTS)
def test_a_fault_is_found(jobs, code):
    source = f"""
        rank = start()
        model, optimizer = build()
        settle_in(model, optimizer)
        {FAULTS[code]}
        while True:
            step(model, optimizer)
    """
    jobs.run(source, 3).verdict(code, [2])
