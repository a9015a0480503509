"""Names torch's types for annotations, without importing torch."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor as Tensor
    from torch import device
    from torch._C._distributed_c10d import ProcessGroup as ProcessGroup
    from torch._C._distributed_c10d import Reducer as Reducer
    from torch._C._distributed_c10d import Work as Work
    from torch.cuda import Event as Event
    from torch.nn import Module as Module
    from torch.nn.parallel import DistributedDataParallel as DistributedDataParallel
    from torch.optim import Optimizer as Optimizer

    Device = device
else:
    Device = DistributedDataParallel = Event = Module = Optimizer = Any
    ProcessGroup = Reducer = Tensor = Work = Any
