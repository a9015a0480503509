import functools

import pytest
from support import standin


@pytest.fixture(scope="session")
def gpus(tmp_path_factory):
    """Give the environment of one job on a host with that many stand-in GPUs."""
    if not standin.header_folders():
        pytest.skip("needs a CUDA build of torch")

    def environment(count, **env):
        host = standin.environment(count, tmp_path_factory.mktemp("nccl"))
        return {**host, "CUDA_VISIBLE_DEVICES": None, **env}

    return environment


@pytest.fixture(
    params=[
        pytest.param("standin", marks=pytest.mark.standin),
        pytest.param("gpu", marks=pytest.mark.gpu),
    ]
)
def two_ranks(request):
    """Give the environment of a job of two ranks: on two stand-in GPUs, or sharing a real one."""
    if request.param == "gpu":
        return dict
    return functools.partial(request.getfixturevalue("gpus"), 2)
