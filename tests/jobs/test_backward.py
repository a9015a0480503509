"""Backward passes of many shapes are recorded, and left as they are."""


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

        for habit in (
            lets_go_of_batch_and_loss, accumulates, has_a_pass_of_its_own_in_between,
            reduces_in_a_nested_pass, trains_in_another_thread, has_uneven_inputs, trains_another_model,
        ):
            for _ in range(20):
                step(model, optimizer)
            habit()
        result(*model.parameters())
        """
    )


def test_each_call_is_recorded_at_its_own_line(jobs):
    source = """
        rank = start()
        model, optimizer = build()
        for number in range(12):
            if (rank, number) == (2, 11):
                dist.all_reduce(torch.ones(1))
            optimizer.zero_grad()
            loss = model(torch.randn(4, 4)).sum()
            if number < 11:
                loss.backward()
            else:
                loss.backward()  # here
    """
    jobs.run(source, 3).verdict("collective-mismatch", [2])


def test_a_timing_that_repeats_by_chance_only_delays_the_record(jobs):
    source = """
        from unittest.mock import ANY

        from ddpguard._capture.comms import ddp
        from ddpguard._capture.core.state import guard
        from ddpguard._model import view
        from ddpguard._record import layout

        rank = start()
        model, optimizer = build()
        recorder, (replica,) = guard.recorder, ddp.ddp_states.values()

        def step_with_a_tie():
            count = recorder.count
            if rank == 1:
                replica.ready_times[0] = ANY
            step(model, optimizer)
            assert rank == 0 or not recorder.ring[latest_call_at(recorder) + layout.FLAGS_OFFSET] & view.IN_BACKWARD
            assert (recorder.count, recorder.latest.state) == (count + 1, view.DONE)
            assert guard.status.unused is None

        for _ in range(3):
            step(model, optimizer)
        step_with_a_tie()
    """
    jobs.run(source).assert_healthy()


def test_waits_and_loading_are_timed_late_in_a_job(jobs):
    source = """
        from ddpguard._capture.training import state

        rank = start()
        model, optimizer = build()

        def load(indices):
            time.sleep(0.004 * rank if indices[0] > 1024 else 0)

        for _ in torch.utils.data.DataLoader(range(1152), collate_fn=load):
            step(model, optimizer)
        pace = state.current().stopwatch.paces[-1]
        assert (pace.reductions, pace.steps) == (1152, 128), pace
        assert pace.loading >= 0.004 * rank and pace.waited > 0, pace
    """
    jobs.run(source).assert_healthy()


def test_a_script_that_begins_to_accumulate_stays_quiet(jobs):
    jobs.run_healthy(
        """
        start()
        model, optimizer = build()
        for number in range(1160):
            if number < 1040 or number % 2:
                optimizer.step()
                optimizer.zero_grad(set_to_none=False)
            model(torch.randn(4, 4)).sum().mul(0.001).backward()
        result(*model.parameters())
        """
    )
