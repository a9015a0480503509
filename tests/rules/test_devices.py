import pytest
from support.records import GIB, Rank, found, site, told, world

from ddpguard._diagnose.analysis.device_table import visible
from ddpguard._model import facts

GPUS = (
    facts.Gpu(0, "GPU-aa11"),
    facts.Gpu(1, "GPU-ab22"),
    facts.Gpu(2, "GPU-cc33", instances=("MIG-x1", "MIG-x2")),
)
USED = {"committed": True, "group": "0"}


@pytest.mark.parametrize(
    ("variable", "uuids"),
    [
        (None, ["GPU-aa11", "GPU-ab22", "MIG-x1"]),
        ("1,0", ["GPU-ab22", "GPU-aa11"]),
        ("GPU-ab, 0", ["GPU-ab22", "GPU-aa11"]),
        ("MIG-x2", ["MIG-x2"]),
        ("0,7,1", ["GPU-aa11"]),
        ("GPU-a", []),
        ("0,0", []),
        ("-1", []),
        ("", []),
    ],
)
def test_visibility_is_read_as_cuda_reads_it(variable, uuids):
    assert visible(GPUS, variable) == uuids


def test_sharing_is_an_error_once_it_reaches_nccl():
    ranks = [rank.sees(2).places(0) for rank in world(2)]
    assert found(ranks) == []
    ranks[0].places(0, **USED)
    assert found(ranks) == []
    ranks[1].places(0, **USED)
    assert found(ranks) == [("error", "device-shared", [0, 1])]
    assert "rank 1   host node  local rank ?  cuda:0 = GPU-0abcdef" in told(ranks)


def test_a_helper_model_may_sit_on_gpu_0():
    assert found([rank.sees(2).places(rank.rank, **USED).places(0) for rank in world(2)]) == []


def test_ordinal_0_everywhere_is_right_when_each_task_is_bound():
    assert found([rank.sees(2, str(rank.rank)).places(0, **USED) for rank in world(2)]) == []


def test_different_ordinals_can_be_one_gpu():
    first, second = world(2)
    ranks = [first.sees(2, "0,1").places(1, **USED), second.sees(2, "1,0").places(0, **USED)]
    assert found(ranks) == [("error", "device-shared", [0, 1])]


def test_without_nvml_nothing_is_claimed_about_sharing():
    assert found([rank.places(0, **USED) for rank in world(2)]) == []


def test_a_failed_placement_names_the_ignored_option():
    ranks = [Rank(n, 2, LOCAL_RANK=str(n)).sees(2).places(0) for n in range(2)]
    for rank in ranks:
        rank.status.devices.flag = facts.LocalRankFlag("--local_rank", 0, passed=False)
    assert found(ranks) == []
    ranks[0].places(0, failed=True).raises("RuntimeError", "CUDA error: out of memory")
    assert found(ranks) == [("error", "device-shared", [0, 1])]
    assert "LOCAL_RANK=1" in told(ranks)


@pytest.fixture(
    params=[
        "Duplicate GPU detected : rank 0 and rank 1 both on CUDA device 1a000",
        "Multiple Ranks are using the same GPU/Partition. Set NCCL_MULTI_RANK_GPU_ENABLE=1",
    ]
)
def refusal(request):
    return "DistBackendError", f"NCCL error in: x, invalid usage\nLast error:\n{request.param}"


def test_nccl_refuses_a_shared_gpu(refusal):
    ranks = [rank.sees(2).places(0) for rank in world(2)]
    ranks[0].raises(*refusal)
    assert found(ranks) == [("error", "device-shared", [0, 1])]


def test_late_visibility_is_why_nccl_finds_a_shared_gpu(refusal):
    rank = Rank(0, 1).raises(*refusal)
    rank.status.devices.late_change = facts.LateChange(None, "2", "driver")
    assert found([rank]) == [("error", "visible-devices-changed", [0])]


def test_more_ranks_than_gpus():
    ranks = [rank.sees(1, "0,1").places(0, **USED) for rank in world(2)]
    assert found(ranks) == [("error", "too-few-devices", [0, 1])]
    rank = Rank(1, 2).sees(1, "0,1").places(1, failed=True)
    assert found([rank]) == []  # the script may fall back to the CPU
    assert found([rank.raises("RuntimeError", "CUDA error")]) == [("error", "too-few-devices", [1])]


def test_without_nvml_a_failure_is_explained_and_the_skip_is_said():
    rank = Rank(1, 2).places(1, failed=True).raises("RuntimeError", "invalid device ordinal")
    assert found([rank]) == [("error", "too-few-devices", [1])]
    assert "NVML is absent" in told([rank])


@pytest.mark.parametrize(
    ("started", "backend", "fires"),
    [(True, "nccl", True), (True, "gloo", False), (False, "nccl", False), (None, "nccl", False)],
)
def test_fork_after_cuda(started, backend, fires):
    rank = Rank(0, 1).sets_up(backend=backend)
    rank.status.devices.fork = facts.Fork(site(3), started)
    assert found([rank]) == ([("error", "cuda-before-fork", [0])] if fires else [])


def test_a_fork_that_the_guard_did_not_see_is_known_by_its_failure():
    rank = Rank(0, 1).raises("RuntimeError", "CUDA error: initialization error")
    rank.status.devices.fork = facts.Fork(site(3))
    assert found([rank]) == [("error", "cuda-before-fork", [0])]


def test_late_visibility_is_a_warning_unless_the_job_fails_of_it():
    rank = Rank(0, 1)
    rank.status.devices.late_change = facts.LateChange(None, "2", "count")
    assert found([rank]) == [("warning", "visible-devices-changed", [0])]
    rank.raises("DeferredCudaCallError", "CUDA call failed lazily: device < num_gpus")
    assert found([rank]) == [("error", "visible-devices-changed", [0])]


@pytest.mark.parametrize(("used", "warns"), [(79, True), (40, False)])
def test_a_gpu_that_is_nearly_full(used, warns):
    codes = [code for _, code, _ in found([Rank(0, 1).sees(1, used=used * GIB).places(0)])]
    assert codes == ["device-memory-low"] * warns


def test_running_out_of_memory_shows_every_gpu():
    ranks = [rank.sees(2, used=10 * GIB).places(rank.rank, **USED) for rank in world(2)]
    ranks[1].raises("OutOfMemoryError", "CUDA out of memory.")
    ranks[0].dies("SIGTERM", ago=3.9)
    assert found(ranks) == [("error", "rank-raised", [1])]
    assert "GPU 0 (H100): 10.0 GiB of 80.0 GiB in use, rank 0" in told(ranks)


@pytest.mark.parametrize(
    ("backend", "total", "free", "workers", "warns"),
    [
        ("nccl", 64, 64, 0, True),
        ("nccl", 8192, 64, 0, False),
        ("gloo", 64, 60, 4, False),
        ("gloo", 64, 2, 4, True),
    ],
)
def test_shared_memory(backend, total, free, workers, warns):
    ranks = [rank.sets_up(backend=backend, phase=facts.READY) for rank in world(2)]
    for rank in ranks:
        rank.status.devices.shm_total, rank.status.devices.loader_workers = total << 20, workers
    assert found(ranks, {"shm_free": free << 20}) == [("warning", "shm-too-small", [])] * warns


def test_late_visibility_does_not_take_the_blame_for_a_later_failure():
    rank = Rank(0, 1).raises("OutOfMemoryError", "CUDA out of memory")
    rank.step, rank.status.devices.late_change = 900, facts.LateChange(None, "2", "driver")
    assert found([rank]) == [
        ("error", "rank-raised", [0]),
        ("warning", "visible-devices-changed", [0]),
    ]
