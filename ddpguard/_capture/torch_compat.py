"""Reads torch's private and version-dependent parts. `patches` lists those that are replaced.

Nothing here starts CUDA, and nothing imports a part of torch that the job has not imported.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import inspect
import sys
import threading
import weakref
from types import FrameType
from typing import Any, Callable, Iterator, NamedTuple

from ddpguard._capture.torch_types import Event
from ddpguard._linux import background

C10D = "torch.distributed.distributed_c10d"
PRETEND_BACKENDS = ("fake", "threaded")  # their ranks are not processes
LAZY_CUDA_INIT = "_lazy_init"
MODULE_CALL = "_call_impl"
FUNCTIONAL = "_c10d_functional"
_STATE_SYNC_FUNCTIONS = ("_sync_module_states", "_sync_params_and_buffers")
_RELAXED_CAPTURE_MODE = 2


class GroupInfo(NamedTuple):
    name: str
    ranks: list[int]  # global ranks
    backend: str


def torch() -> Any:
    return sys.modules["torch"]


def c10d() -> Any:
    return sys.modules[C10D]


def distributed() -> Any:
    return sys.modules["torch.distributed"]


def is_written_in_python(group: object) -> bool:
    """Return whether the group's own methods see even the calls that torch issues from C++."""
    return type(group).__module__ not in (C10D, "torch._C._distributed_c10d")


def has_own_completion(work: Any) -> bool:
    """Return whether a `Work` class that is written in Python defines `is_completed`."""
    return any(
        inspect.isfunction(inspect.unwrap(vars(kind)["is_completed"]))
        for kind in type(work).__mro__
        if "is_completed" in vars(kind)
    )


def versions() -> dict[str, str]:
    found = {"torch": str(torch().__version__), "CUDA": torch().version.cuda}
    with contextlib.suppress(Exception):
        found["NCCL"] = ".".join(map(str, torch().cuda.nccl.version()))
    return {name: version for name, version in found.items() if version}


def built_backends() -> tuple[str, ...]:
    names = ("gloo", "nccl", "mpi", "ucc", "xccl")
    return tuple(name for name in names if getattr(c10d(), f"is_{name}_available", bool)())


def _registry(name: str) -> Any:
    world = getattr(c10d(), "_world", None)
    return getattr(world, name) if world is not None else getattr(c10d(), f"_{name}")


def describe_group(group: Any) -> GroupInfo | None:
    """Return what torch.distributed knows of the group, if anything."""
    ranks = _registry("pg_group_ranks").get(group)
    entry, name = _registry("pg_map").get(group), _registry("pg_names").get(group)
    if ranks is None or entry is None or name is None:
        return None
    backend = str(entry[0])
    if backend == "undefined":
        backend = str(c10d().get_backend_config(group))
    if group is distributed().group.WORLD:  # after `shrink_group` torch lists the old ranks
        return GroupInfo("0", list(range(len(ranks))), backend.lower())
    return GroupInfo(str(name), sorted(ranks, key=ranks.get), backend.lower())


def known_groups() -> list[Any]:
    return list(_registry("pg_map"))


def group_timeout(group: Any, device_type: str) -> float | None:
    with contextlib.suppress(Exception):
        if hasattr(group, "_get_backend"):
            group = group._get_backend(torch().device(device_type))
        return float(group.options._timeout.total_seconds())
    return None


def default_timeout(backend: str) -> float:
    timeout = getattr(c10d(), "default_pg_nccl_timeout", None) if backend == "nccl" else None
    return float((timeout or c10d().default_pg_timeout).total_seconds())


def group_request(arguments: dict[str, Any]) -> tuple[str, list[int]]:
    """Return the name and the global ranks that `_new_process_group_helper` is asked for."""
    name = arguments.get("group_name") or c10d()._group_count
    return str(name), list(arguments.get("global_ranks_in_group", arguments.get("group_ranks", [])))


def resolve_group(name_or_group: Any) -> Any:
    if isinstance(name_or_group, str):
        return torch()._C._distributed_c10d._resolve_process_group(name_or_group)
    if isinstance(name_or_group, torch().ScriptObject):
        return distributed().ProcessGroup.unbox(name_or_group)
    return name_or_group


def functional_operators() -> Iterator[tuple[str, Any]]:
    """Yield the functional collectives with one native implementation for all devices."""
    namespace = getattr(torch().ops, FUNCTIONAL)
    names = ["all_reduce", "all_gather_into_tensor", "reduce_scatter_tensor"]
    names += [name + suffix for name in names for suffix in ("_", "_out", "_coalesced")]
    names += [
        "all_reduce_coalesced_",
        "all_to_all_single",
        "broadcast",
        "broadcast_",
        "wait_tensor",
    ]
    has_kernel = torch()._C._dispatch_has_kernel_for_dispatch_key
    for name in [*names, "isend", "irecv", "batch_p2p_ops"]:
        full = f"{FUNCTIONAL}::{name}"
        is_native = hasattr(namespace, name) and has_kernel(full, "CompositeExplicitAutograd")
        if is_native and not has_kernel(full, "CPU") and not has_kernel(full, "CUDA"):
            yield name, getattr(namespace, name).default


def argument_names(operator: Any) -> list[str]:
    return [argument.name for argument in operator._schema.arguments]


def call_native(operator: Any, args: Any, kwargs: Any) -> Any:
    return operator._op_dk(torch()._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)


def storage_identity(tensor: Any) -> int:
    return int(tensor.untyped_storage()._cdata)


def is_placeholder(tensor: Any) -> bool:
    """Return whether it is a tensor without data, as tracing passes."""
    if type(tensor) is autograd.tensor:
        return False
    names = (kind.__name__ for kind in type(tensor).__mro__)
    return any(name in ("FakeTensor", "FunctionalTensor") for name in names)


def script_as(original: Any, wrapper: Any) -> None:
    """Have TorchScript, which knows torch's functions by identity, take a wrapper for its own."""
    builtins: Any = sys.modules.get("torch.jit._builtins")
    operator = builtins and builtins._find_builtin(original)
    if operator:
        builtins._register_builtin(wrapper, operator)


def hide_from_compiler(dynamo: Any) -> None:
    rules: Any = getattr(dynamo, "trace_rules", None)
    (rules if hasattr(rules, "add") else dynamo.skipfiles).add("ddpguard")


class Autograd:
    """Holds what every backward pass needs of the engine, so that it is looked up once."""

    __slots__ = ("current_task", "queue_callback", "tensor")

    def __init__(self) -> None:
        self.current_task: Callable[[], int] = lambda: -1  # outside a backward pass, or unknown
        self.tensor: Any = None

    def look_up(self) -> None:
        module = torch()
        self.tensor = module.Tensor
        self.current_task = getattr(module._C, "_current_graph_task_id", self.current_task)
        self.queue_callback = module.autograd.Variable._execution_engine.queue_callback

    def hook_roots(self, roots: Any, hook: Callable[[Any], None]) -> list[Any]:
        """Have `hook` called as a backward pass from `roots` begins, and return the handles."""
        compiler = sys.modules.get("torch._dynamo.compiled_autograd")
        if compiler is not None and getattr(compiler, "compiled_autograd_enabled", False):
            return []
        listed = roots if isinstance(roots, (list, tuple)) else (roots,)
        with torch()._C.DisableTorchFunction():  # a subclass must not see the guard's hook
            return [
                self.tensor.register_hook(root, hook)
                for root in listed
                if getattr(root, "grad_fn", None) is not None
            ]


autograd = Autograd()


def gradient_version(parameter: Any) -> tuple[int, int] | None:
    gradient = None if parameter is None else parameter.grad
    return None if gradient is None else (id(gradient), gradient._version)


def reduced_parameters(ddp: Any) -> list[tuple[str, Any]]:
    """Return the named parameters that DDP reduces, in the reducer's order."""
    named = ddp.module.named_parameters()
    ignored = ddp.parameters_to_ignore
    return [(name, value) for name, value in named if value.requires_grad and name not in ignored]


def parameter_reference(root: Any, path: str, parameter: Any) -> Callable[[], Any]:
    """Return a function that gives the parameter, or None once its module no longer holds it.

    `torch.utils.swap_tensors`, which loading and conversion may use, refuses a tensor that has a
    weak reference. So this goes through the module.
    """
    modules, _, name = path.rpartition(".")
    for part in modules.split(".") if modules else ():
        root = root._modules.get(part, root)
    if root._parameters.get(name) is not parameter:  # the module names its parameters by itself
        return weakref.ref(parameter)
    owner, identity = weakref.ref(root), id(parameter)

    def find() -> Any:
        module = owner()
        found = None if module is None else module._parameters.get(name)
        return found if id(found) == identity else None

    return find


def ignored_by_ddp(module: Any) -> set[str]:
    return set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))


def parameters_ignored_by(ddp: Any) -> list[Any]:
    ignored = () if ddp is None else ddp.parameters_to_ignore
    return [p for name, p in ddp.module.named_parameters() if name in ignored] if ignored else []


def is_syncing_state(wrapper: FrameType) -> bool:
    """Return whether a broadcast's wrapper was called by DDP's copying of a whole module."""
    callers = (wrapper.f_back, wrapper.f_back and wrapper.f_back.f_back)
    return any(frame and frame.f_code.co_name in _STATE_SYNC_FUNCTIONS for frame in callers)


def running_ddp(reducer: object) -> Any:
    """Return the DDP wrapper on this thread's stack that owns the reducer, if there is one."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code.co_filename.endswith("parallel/distributed.py"):
            found = frame.f_locals.get("ddp", frame.f_locals.get("self"))
            if getattr(found, "reducer", None) is reducer:
                return found
        frame = frame.f_back
    return None


def forward_arguments(frame: FrameType | None) -> tuple[Any, Any] | None:
    """Return the inputs, if `frame` is DDP's forward pass or a subclass's copy of it."""
    if frame is None or frame.f_code.co_varnames[:3] != ("self", "inputs", "kwargs"):
        return None
    variables = frame.f_locals
    return variables["inputs"], variables["kwargs"]


def is_readable(value: Any) -> bool:
    """Return whether it is a plain, real tensor. To read a DTensor, say, may communicate."""
    module = torch()
    return (
        (type(value) is module.Tensor or type(value) is module.nn.Parameter)
        and value.layout is module.strided
        and (value.is_cuda or value.device.type == "cpu")
        and not (value.is_quantized or value.is_complex() or getattr(value, "is_nested", False))
        and value.numel() > 0
    )


def as_plain(value: Any) -> Any:
    """Strip a subclass that only adds labels, as torchvision's images do."""
    kind, tensor = type(value), torch().Tensor
    if kind is tensor or not issubclass(kind, tensor):
        return value
    has_own_kernels = any(
        "__torch_dispatch__" in vars(base) for base in kind.__mro__[: kind.__mro__.index(tensor)]
    )
    if has_own_kernels or torch().nn.parameter.is_lazy(value):
        return value
    with torch()._C.DisableTorchFunction():
        return tensor.detach(value)


def is_finite_cpu_scalar(value: Any) -> bool:
    if type(value) is not autograd.tensor:
        return False
    is_cpu = getattr(value, "is_cpu", None)  # from torch 1.13, and far quicker than `device`
    if not (value.device.type == "cpu" if is_cpu is None else is_cpu) or value.dim():
        return False
    number = value.item()
    return bool(number - number == 0)  # unlike `math.isfinite`, it takes a complex one


def is_dense(tensor: Any) -> bool:
    return bool(
        tensor.is_contiguous()
        or tensor.is_contiguous(memory_format=torch().channels_last)
        or tensor.is_contiguous(memory_format=torch().channels_last_3d)
    )


def is_whole_parameter(value: Any) -> bool:
    marks = ("_is_flat_param", "_fsdp_flattened", "_ddp_ignored", "tensor_model_parallel")
    return is_readable(value) and not any(getattr(value, mark, False) for mark in marks)


def has_python_comm_hook(ddp: Any) -> bool:
    if getattr(ddp, "_comm_hooks", None):
        return True
    name = ddp._get_ddp_logging_data().get("comm_hook")
    return bool(name) and not name.startswith("BuiltinCommHookType")


def reduction_is_unfinished(ddp: Any) -> bool:
    """Return whether the reducer still lacks gradients, or True if it cannot be asked.

    Call it only where a reduction was cut short or has just ended.
    """
    try:
        if hasattr(ddp.reducer, "_check_reducer_finalized"):
            ddp.reducer._check_reducer_finalized()
        elif ddp._has_rebuilt_buckets or (ddp.find_unused_parameters and not ddp.static_graph):
            # It makes the same check first. Only in these cases is it sure not to broadcast.
            ddp.reducer._rebuild_buckets()
        else:
            return True
    except RuntimeError:
        return True
    return False


def current_stream(device_index: int) -> int:
    return int(torch()._C._cuda_getCurrentRawStream(device_index))


def record_event(device: int, event: Event | None = None, enable_timing: bool = False) -> Event:
    """Record an event, a new one by default, in the device's current stream."""
    cuda = torch().cuda
    if event is None:
        event = cuda.Event(enable_timing=True) if enable_timing else cuda.Event()
    event.record(cuda.current_stream(device))
    return event


def prepare_polling(device: int) -> None:
    """Keep a background thread's queries from starting GPU 0, or spoiling a graph capture."""
    if background.is_background_thread(threading.get_ident()):
        torch()._C._cuda_setDevice(device)
        _capture_mode_setter()(ctypes.byref(ctypes.c_int(_RELAXED_CAPTURE_MODE)))


@functools.lru_cache(maxsize=None)
def _capture_mode_setter() -> Any:
    if torch().version.hip:
        return ctypes.CDLL("libamdhip64.so").hipThreadExchangeStreamCaptureMode
    return ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode


def is_capturing_graph() -> bool:
    return bool(torch()._C._cuda_isCurrentStreamCapturing())


def cuda_is_spoilt_by_fork() -> bool:
    return bool(torch().cuda._is_in_bad_fork())


def cached_device_count() -> int | None:
    """Return the number of GPUs that old torch has cached, even before the driver started."""
    count = torch().cuda.device_count
    return int(count()) if hasattr(count, "cache_info") and count.cache_info().currsize else None


def default_store() -> Any:
    return c10d()._get_default_store()


def calls_so_far(group: Any) -> int:
    with contextlib.suppress(AttributeError, RuntimeError):
        return int(group._get_sequence_number_for_group())
    return 0
