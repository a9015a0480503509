import pytest

from ddpguard._cli.doctor import checks
from ddpguard._model.facts import Gpu

PLACE = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "node0", "MASTER_PORT": "29500"}


@pytest.mark.parametrize(
    ("environ", "status"),
    [
        (PLACE, "pass"),
        ({**PLACE, "RANK": "2"}, "fail"),
        ({**PLACE, "MASTER_PORT": "http"}, "fail"),
        ({**PLACE, "MASTER_ADDR": "localhost", "GROUP_WORLD_SIZE": "2"}, "warn"),
        ({"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "2"}, "fail"),
        (
            {
                "SLURM_PROCID": "1",
                "SLURM_STEP_NUM_TASKS": "2",
                "MASTER_ADDR": "a",
                "MASTER_PORT": "1",
            },
            "pass",
        ),
    ],
)
def test_launcher(environ, status):
    check = checks.launcher(environ)
    assert (check.status, bool(check.fix)) == (status, status != "pass")


def test_gpus():
    found = (Gpu(0, "GPU-a", "H100", 100, 95), Gpu(1, "GPU-b", "H100", 100, 0))
    assert [check.status for check in checks.gpus(found, {})] == ["pass", "warn", "pass"]
    assert [check.status for check in checks.gpus(found, {"CUDA_VISIBLE_DEVICES": "1,2"})] == [
        "fail",
        "pass",
    ]
    assert "skipped" in checks.gpus(None, {})[0].detail


@pytest.mark.parametrize(
    ("environ", "status"),
    [
        ({"NCCL_SOCKET_IFNAME": "eth"}, "pass"),
        ({"NCCL_SOCKET_IFNAME": "=eth"}, "fail"),
        ({"GLOO_SOCKET_IFNAME": "ib0"}, "fail"),
    ],
)
def test_interfaces(environ, status):
    assert checks.interfaces({"lo": "127.0.0.1", "eth0": "10.0.0.2"}, environ).status == status


def test_dockers_default_shared_memory_is_a_warning():
    assert checks.shared_memory(64 << 20, 64 << 20).status == "warn"
    assert checks.shared_memory(8 << 30, 8 << 30).status == "pass"
