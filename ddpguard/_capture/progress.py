"""Takes the epoch from the sampler, and watches DataLoaders and their workers."""

from __future__ import annotations

import sys
from typing import Any

from ddpguard._capture import context, probing, torch_access
from ddpguard._capture.failsafe import Check
from ddpguard._capture.guard import guard
from ddpguard._capture.patching import before, patch

_optimizers: list[bool] = []
_LOADERS = Check("the recording of epochs and DataLoaders")


def has_trained() -> bool:
    return bool(_optimizers)


@_LOADERS
def _before_optimizer(*_: Any, **__: Any) -> None:
    _optimizers[:] = [True]


@_LOADERS
def _before_epoch(_: Any, epoch: Any = None) -> None:
    context.set_epoch(epoch)


@_LOADERS
def _before_loading(loader: Any) -> None:
    if loader.num_workers > guard.status.devices.loader_workers:
        guard.status.devices.loader_workers = loader.num_workers
        guard.post_status()


def _wrap_worker(original: Any) -> Any:
    def work(*args: Any, **kwargs: Any) -> Any:
        probing.publish_worker()
        try:
            return original(*args, **kwargs)
        finally:
            _LOADERS(probing.withdraw)()

    return work


def install() -> None:
    torch = torch_access.torch()
    patch(torch.utils.data.distributed.DistributedSampler, "set_epoch", before(_before_epoch))
    patch(torch.utils.data.DataLoader, "__iter__", before(_before_loading))
    patch(torch.optim.Optimizer, "__init__", before(_before_optimizer))
    module, function = torch_access.LOADER_WORKER
    patch(sys.modules[module], function, _wrap_worker)
