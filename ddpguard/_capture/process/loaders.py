"""Takes the epoch from the sampler, and watches DataLoaders and their workers."""

from __future__ import annotations

import sys
from typing import Any

from ddpguard._capture import torch_compat
from ddpguard._capture.core import labels
from ddpguard._capture.core.failsafe import Check
from ddpguard._capture.core.patching import before, patch
from ddpguard._capture.core.state import guard
from ddpguard._capture.process import stack_publisher

_optimizers: list[bool] = []
_LOADERS = Check("the recording of epochs and DataLoaders")


def has_trained() -> bool:
    return bool(_optimizers)


@_LOADERS
def _before_optimizer(*_: Any, **__: Any) -> None:
    _optimizers[:] = [True]


@_LOADERS
def _before_epoch(_: Any, epoch: Any = None) -> None:
    labels.set_epoch(epoch)


@_LOADERS
def _before_loading(loader: Any) -> None:
    if loader.num_workers > guard.status.devices.loader_workers:
        guard.status.devices.loader_workers = loader.num_workers
        guard.publish_status()


def _wrap_worker(original: Any) -> Any:
    def work(*args: Any, **kwargs: Any) -> Any:
        stack_publisher.publish_worker()
        try:
            return original(*args, **kwargs)
        finally:
            _LOADERS(stack_publisher.withdraw)()

    return work


def install() -> None:
    torch = torch_compat.torch()
    patch(torch.utils.data.distributed.DistributedSampler, "set_epoch", before(_before_epoch))
    patch(torch.utils.data.DataLoader, "__iter__", before(_before_loading))
    patch(torch.optim.Optimizer, "__init__", before(_before_optimizer))
    module, function = torch_compat.LOADER_WORKER
    patch(sys.modules[module], function, _wrap_worker)
