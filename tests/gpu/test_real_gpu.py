"""Each of these needs one real GPU."""

import pytest
from support.jobs import DDPGUARD

pytestmark = pytest.mark.gpu

# NCCL lets ranks share a GPU if it takes them for different hosts; they then talk over loopback.
NCCL = """
        os.environ["NCCL_HOSTID"] = "host" + os.environ["RANK"]
        torch.cuda.set_device(0)
        rank = start("nccl")
        ones = lambda count=1: torch.ones(count, device="cuda")
        dist.all_reduce(ones())
"""
TRAIN = """
        net = nn.Sequential(nn.Linear(4, 8), {norm}(8), nn.Linear(8, 1)).cuda()
        model, optimizer = build(net, device_ids=[0])
        for _ in range(30):
            dist.all_reduce(step(model, optimizer))
        list(torch.utils.data.DataLoader(range(4), num_workers=1))  # it forks, with events about
        result(*model.parameters())
        dist.barrier()
        dist.destroy_process_group()
"""


@pytest.mark.parametrize("ranks", [1, 2])
def test_training_on_nccl(jobs, ranks):
    jobs.run_healthy(NCCL + TRAIN.format(norm="nn.SyncBatchNorm"), ranks)


def test_two_gloo_ranks_may_share_a_gpu(jobs):
    jobs.run_healthy("\n        rank = start()" + TRAIN.format(norm="nn.BatchNorm1d"))


def test_calls_that_rightly_differ_on_nccl(jobs):
    jobs.run_healthy(
        NCCL
        + """
        uneven = [ones(1), ones(3)]
        dist.all_gather(uneven, ones(1 + 2 * rank) * rank)
        for _ in range(2):
            swapped = ones()
            ops = [dist.P2POp(dist.irecv, swapped, 1 - rank), dist.P2POp(dist.isend, ones() * rank, 1 - rank)]
            [work.wait() for work in dist.batch_isend_irecv(ops)]
        for call in (dist.send, dist.recv) if rank else (dist.recv, dist.send):
            call(ones(), 1 - rank)
        torch.cuda._sleep(4_000_000_000 * rank)  # the other rank's calls wait in its queue
        for _ in range(100):
            dist.all_reduce(ones(), async_op=True).wait()
        dist.all_gather_object([None, None], "x" * rank)
        result(*uneven, swapped)
        dist.destroy_process_group()
        """
    )


def test_two_nccl_ranks_on_one_gpu(jobs):
    jobs.run(
        """
        start("nccl")
        build(nn.Linear(4, 4).cuda(0))  # here
        """,
        env={"CUDA_VISIBLE_DEVICES": 0},
    ).verdict("too-few-devices", [0, 1], "share one", "local rank")


def test_a_mismatch_on_nccl(jobs):
    jobs.run(
        NCCL
        + """
        model, optimizer = build(nn.Linear(4, 1).cuda())
        for i in range(20):
            loss = step(model, optimizer)
            if rank == 0 and i == 5:
                dist.all_reduce(loss)  # here
            loss.item()
        """
    ).verdict("collective-mismatch", [0])


def test_a_deadlock_on_nccl(jobs):
    jobs.run(
        NCCL
        + """
        groups = [dist.new_group(), dist.new_group()]
        for group in groups:
            dist.all_reduce(ones(), group=group)
        total = ones()
        torch.cuda.synchronize()
        dist.all_reduce(total, group=groups[rank])  # here
        total.item()
        dist.all_reduce(total, group=groups[1 - rank])
        """
    ).verdict("deadlock", [0, 1])


def test_the_absent_rank_is_named_before_the_watchdog_aborts(jobs):
    job = jobs.run(
        NCCL.replace('"nccl"', '"nccl", timeout=timedelta(seconds=20)')
        + """
        if rank == 1:
            time.sleep(999)  # here
        total = ones()
        dist.all_reduce(total)
        total.item()
        """,
        env={"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": 100},
    )
    job.verdict("rank-stalled", [1])
    assert job.output.index("warning[rank-stalled]") < job.output.index("Watchdog caught")


def test_a_killed_rank_on_nccl(jobs):
    jobs.run(
        NCCL
        + """
        ones().item()
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        dist.barrier()
        """
    ).verdict("rank-died", [1])


@pytest.mark.parametrize("mode", ["run", "api"])
def test_fork_after_cuda(jobs, mode):
    jobs.run(
        """
        def work(rank):
            start("nccl", rank=0, world_size=1)
            dist.barrier()

        torch.cuda.is_available()
        torch.multiprocessing.start_processes(work, start_method="fork")  # here
        """,
        mode=mode,
        launcher="python",
    ).verdict("cuda-before-fork", [0], "spawn")


def test_the_guard_does_not_start_cuda(jobs):
    jobs.run_healthy(
        """
        import ctypes
        start()
        dist.barrier()
        not_initialised = ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(ctypes.byref(ctypes.c_int()))
        result(torch.tensor(not_initialised))
        """,
        1,
    )


def test_graph_capture_while_the_guard_polls_a_queued_call(jobs):
    jobs.run_healthy(
        NCCL
        + """
        total, graph, side = ones(), torch.cuda.CUDAGraph(), torch.cuda.Stream()
        total.add_(1)
        torch.cuda.synchronize()
        time.sleep(0.5)  # NCCL's own watchdog must be done with the earlier calls
        torch.cuda._sleep(2_000_000_000)
        if "ddpguard" in sys.modules:
            sys.modules["ddpguard._capture.comms.completion"].queues.follow([sys.modules["ddpguard._capture.core.state"].guard.recorder.latest])
        with torch.cuda.stream(side):
            graph.capture_begin()
            total.add_(1)
            time.sleep(1)
            dist.all_reduce(total)
            graph.capture_end()
        torch.cuda.synchronize()
        for _ in range(3):
            graph.replay()
        result(total)
        del graph
        dist.destroy_process_group()
        """,
        1,
    )


def test_no_synchronisation_is_added(jobs):
    jobs.run(
        NCCL
        + """
        model, optimizer = build(nn.Linear(4, 1).cuda())
        for _ in range(15):  # DDP synchronises while it times its first steps
            dist.all_reduce(step(model, optimizer))
        torch.cuda.synchronize()
        busy = torch.cuda.Event()
        torch.cuda._sleep(10_000_000_000)
        busy.record()
        for _ in range(5):
            dist.all_reduce(step(model, optimizer))
        assert not busy.query()
        dist.destroy_process_group()
        """,
        1,
    ).assert_healthy()


def test_running_out_of_memory_lists_the_gpus(jobs):
    jobs.run(
        NCCL
        + """
        if rank == 1:
            torch.empty(1 << 42, device="cuda")  # here
        dist.barrier()
        """
    ).verdict("rank-raised", [1], "OutOfMemoryError", "GPU 0", "in use")


def test_the_doctor_uses_nccl(jobs):
    job = jobs.command([*DDPGUARD, "doctor"]).wait()
    assert job.status == 0 and "pass  all-reduce     nccl" in job.output


def test_silent_failures_on_nccl(jobs):
    job = jobs.run(
        NCCL
        + """
        model, optimizer = build(nn.Linear(4, 1).cuda(), device_ids=[0])
        for number in range(100):
            optimizer.param_groups[0]["lr"] = 0.1 if rank and number > 10 else 0.01
            time.sleep(0.1 * rank)
            batch = torch.full((4, 4), float("nan") if (rank, number) == (1, 90) else number / 100)
            optimizer.zero_grad()
            model(batch.cuda()).sum().backward()
            optimizer.step()
        dist.destroy_process_group()
        """
    )
    assert {finding.code: finding.culprit_ranks for finding in job.report().findings} == {
        "duplicate-data": [0, 1],
        "replicas-diverged": [0, 1],
        "straggler": [1],
        "non-finite": [1],
    }
    assert "came in with the input" in job.output


def test_a_nan_late_in_the_job_on_nccl(jobs):
    jobs.run(
        NCCL
        + """
        model, optimizer = build(nn.Linear(4, 1).cuda(), device_ids=[0])
        settle_in(model, optimizer)
        for number in range(40):
            batch = torch.randn(4, 4) * (float("nan") if (rank, number) == (1, 3) else 1)
            optimizer.zero_grad()
            model(batch.cuda()).sum().backward()
            optimizer.step()
        dist.destroy_process_group()
        """
    ).warning("non-finite", [1], "step 34", "came in with the input")


def test_assert_same_on_cuda_tensors(jobs):
    jobs.run(
        NCCL
        + """
        import ddpguard
        ddpguard.assert_same(equal=ones(5), table=ones(5) * rank)  # here
        dist.destroy_process_group()
        """
    ).verdict("values-differ", [0, 1], "`table`", "mean 1")
