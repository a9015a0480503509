"""Ranks that raise, die or leave, in real processes."""

import pytest

TRAIN = """
import ctypes
rank = start()
model, optimizer = build()
try:
    for i in range(20):
        if rank == 1 and i == 5:
            {fault}  # here
        step(model, optimizer)
{cleanup}
"""


def train(fault, cleanup="finally: pass"):
    return TRAIN.format(fault=fault, cleanup=cleanup)


@pytest.mark.parametrize(
    "cleanup",
    [
        "finally: pass",
        "finally: dist.barrier()",
        "finally: dist.destroy_process_group()",
        "except KeyError: sys.exit(1)",
        "except KeyError: dist.destroy_process_group()",
    ],
)
def test_an_exception_is_found_whatever_cleans_up(jobs, cleanup):
    jobs.run(train("{}['label']", cleanup), 3).verdict("rank-raised", [1], "KeyError: 'label'")


def test_an_exception_is_found_while_a_thread_keeps_the_process_alive(jobs):
    fault = "threading.Thread(target=time.sleep, args=(999,)).start(); 1 / 0"
    jobs.run(train(fault), mode="api").verdict("rank-raised", [1], "ZeroDivisionError")


@pytest.mark.parametrize("mode", ["run", "api"])
def test_a_crash_gives_its_signal_and_line(jobs, mode):
    jobs.run(train("ctypes.string_at(0)"), mode=mode).verdict("rank-died", [1], "SIGSEGV")


@pytest.mark.parametrize("name", ["SIGKILL", "SIGTERM", "SIGABRT"])
def test_a_signal_to_one_rank(jobs, name):
    source = train(f"os.kill(os.getpid(), signal.{name})").replace("# here", "")
    jobs.run(source, 3).verdict("rank-died", [1], name)


@pytest.mark.parametrize("call", ["sys.exit(0)", "sys.exit(3)", "os._exit(0)"])
def test_an_early_exit_gives_its_line(jobs, call):
    jobs.run(train(call)).verdict("rank-exited", [1], "exited with status")


def test_an_error_in_a_loader_worker_cites_the_data_set(jobs):
    jobs.run(
        """
        class Samples(torch.utils.data.Dataset):
            def __len__(self):
                return 8

            def __getitem__(self, index):
                if rank == 1 and index == 4:
                    raise OSError("bad file 4")  # here
                return index

        rank = start()
        for batch in torch.utils.data.DataLoader(Samples(), num_workers=1):
            dist.all_reduce(batch)
        """
    ).verdict("rank-raised", [1], "OSError: bad file 4")


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_torchs_own_launcher(jobs, method):
    jobs.run(
        f"""
        def work(rank):
            start(rank=rank, world_size=2)
            if rank == 1:
                raise ValueError("no labels")  # here
            dist.barrier()

        if __name__ == "__main__":
            torch.multiprocessing.start_processes(work, nprocs=2, start_method="{method}")
        """,
        launcher="python",
    ).verdict("rank-raised", [1], "no labels")


def test_plain_multiprocessing_fails_though_its_parent_exits_with_zero(jobs):
    jobs.run(
        """
        import multiprocessing

        def work(rank):
            start(rank=rank, world_size=2)
            if rank == 1:
                raise ValueError("no labels")  # here
            dist.barrier()

        context = multiprocessing.get_context("fork")
        ranks = [context.Process(target=work, args=(rank,)) for rank in range(2)]
        [rank.start() for rank in ranks]
        [rank.join() for rank in ranks]
        """,
        launcher="python",
    ).verdict("rank-raised", [1], "no labels")


def test_an_elastic_restart_that_finishes_exits_with_zero(jobs):
    job = jobs.run(
        """
        rank, attempt = int(os.environ["RANK"]), os.environ["TORCHELASTIC_RESTART_COUNT"]
        store = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]), 2, False, wait_for_workers=False)
        start(store=dist.PrefixStore(attempt, store), rank=rank, world_size=2)
        dist.barrier()
        if rank == 0 and attempt == "0":
            dist.broadcast(torch.ones(1), 0)
        dist.barrier()
        """,
        launcher="run --max_restarts=1",
    )
    assert job.status == 0
    assert [finding.code for finding in job.report().findings] == ["collective-mismatch"]
