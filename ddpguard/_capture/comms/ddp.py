"""Records DDP's own communication, which it issues from C++, as one call for each phase."""

from __future__ import annotations

import dataclasses
import inspect
import sys
import threading
import weakref
from types import FrameType
from typing import Any, Callable

from ddpguard._capture import torch_compat
from ddpguard._capture.comms import completion, groups, process_group
from ddpguard._capture.core import callsites
from ddpguard._capture.core.failsafe import CALLS
from ddpguard._capture.core.patching import before, patch
from ddpguard._capture.core.recorder import CallHandle, Encoded, Recorder, encode
from ddpguard._capture.core.state import guard
from ddpguard._capture.process import devices
from ddpguard._model import facts, view
from ddpguard._model.view import BACKWARD_DUE

_MOST_TENSORS = 4000
_BUCKETS = encode(view.Signature(view.DDP_BUCKETS))
_VERIFY = encode(view.Signature(view.DDP_VERIFY))


class DdpState:
    """What the guard knows of one DDP wrapper. It is kept apart, so it is in no checkpoint."""

    def __init__(self, ddp: Any, state: groups.GroupState) -> None:
        parameters = torch_compat.reduced_parameters(ddp) or list(ddp.module.named_parameters())
        self.ddp = weakref.ref(ddp)
        self.names = [name for name, _ in parameters]
        self.parameters = [
            torch_compat.parameter_reference(ddp.module, *entry) for entry in parameters
        ]
        self.first_parameter = self.parameters[0]
        self.device = parameters[0][1].device
        self.device_type: str = self.device.type
        self.elements = sum(parameter.numel() for _, parameter in parameters)
        self.gradients = encode(view.Signature(view.DDP_GRADIENTS, elements=self.elements))
        self.python_hook = torch_compat.has_python_comm_hook(ddp)
        self.ready_times: list[int] = ddp.reducer.get_backward_stats()
        self.expects_backward = False  # the reducer expects a backward pass
        self.inputs: Any = None  # arguments and keywords, from a forward pass until its backward
        weakref.finalize(ddp, setattr, self, "inputs", None).atexit = False
        self.reductions = 0
        self.buckets_settled = False
        self.bind(state)

    def bind(self, state: groups.GroupState) -> None:
        """A wrapper can outlive a record."""
        self.state, self.recorder = state, state.recorder
        self.stream = state.stream(self.device_type)

    def begin(
        self, encoded: Encoded, frame: FrameType, site: int = 0, lane: int = 0
    ) -> CallHandle | None:
        stream = self.stream
        if stream is None:
            return None
        return process_group.begin(
            self.state, stream, encoded, self.device, frame, site=site, lane=lane
        )


ddp_states: dict[int, DdpState] = {}  # by reducer, oldest first
on_new: list[Callable[[DdpState], object]] = []
on_forward: list[Callable[[DdpState], None]] = []


def _ddp_state(reducer: Any, ddp: Any = None) -> DdpState | None:
    """Called from a hook that DDP called, so a wrapper made before `install` is on the stack."""
    recorder, ddp_state = guard.recorder, ddp_states.get(id(reducer))
    if recorder is None or not CALLS.is_on:
        return None
    if ddp_state is not None and ddp_state.recorder is recorder:
        return ddp_state
    frame = sys._getframe(1)
    while ddp_state is None and ddp is None and frame.f_back is not None:
        frame = frame.f_back
        if frame.f_code.co_filename.endswith("parallel/distributed.py"):
            found = frame.f_locals.get("ddp", frame.f_locals.get("self"))
            ddp = found if getattr(found, "reducer", None) is reducer else None
    ddp = ddp_state.ddp() if ddp_state else ddp
    state = None if ddp is None else groups.state_of(recorder, ddp.process_group)
    if state is None:
        return None
    if ddp_state is None:
        ddp_state = ddp_states[id(reducer)] = DdpState(ddp, state)
        weakref.finalize(reducer, ddp_states.pop, id(reducer), None).atexit = False
        for callback in on_new:
            callback(ddp_state)
    else:
        ddp_state.bind(state)
    return ddp_state


def refresh_flags(recorder: Recorder) -> None:
    for ddp_state in tuple(ddp_states.values()):
        if ddp_state.expects_backward:
            recorder.flags |= view.BACKWARD_DUE
            return
    recorder.flags &= ~view.BACKWARD_DUE


@CALLS
def _before_construction(original: Any, args: Any, kwargs: Any) -> facts.Model | None:
    recorder = guard.recorder
    try:
        arguments = inspect.signature(original).bind(*args, **kwargs).arguments
        module = arguments["module"]
        parameters, buffers = list(module.named_parameters()), list(module.named_buffers())
        group = arguments.get("process_group") or torch_compat.distributed().group.WORLD
        if arguments.get("device_mesh") is not None:
            group = arguments["device_mesh"].get_group(mesh_dim=0)
        ignored = torch_compat.ignored_by_ddp(module)
        kinds = [("parameter" if p.requires_grad else "frozen parameter") for _, p in parameters]
        tensors = tuple(
            facts.TensorInfo(name, kind, tuple(tensor.shape), str(tensor.dtype).split(".")[-1])
            for (name, tensor), kind in zip(parameters + buffers, kinds + ["buffer"] * len(buffers))
            if name not in ignored
        )
        device = next(p.device for name, p in parameters if p.requires_grad and name not in ignored)
    except (AttributeError, KeyError, RuntimeError, StopIteration, TypeError, ValueError):
        return None  # DDP is about to refuse it
    state = recorder and groups.state_of(recorder, group)
    stream = state and state.stream(device.type)
    if not recorder or not stream:
        return None
    if device.type == "cuda" and stream.channel.backend == "nccl":
        devices.commit(device.index, "DistributedDataParallel", stream.channel.group)
    shares_buffers = arguments.get("broadcast_buffers") is not False
    if arguments.get("init_sync") is False:  # the script vouches for its models
        return None
    model = facts.Model(
        stream.channel.key,
        stream.position,
        tensors[:_MOST_TENSORS],
        callsites.here(),
        shares_buffers,
    )
    recorder.writer.note(facts.NotesEntry(model=model), share=0.9)
    return model


@CALLS
def _after_refusal(model: facts.Model | None) -> None:
    if model is not None and guard.recorder is not None:
        guard.recorder.writer.note(facts.NotesEntry(model=dataclasses.replace(model, refused=True)))


@CALLS
def _after_construction(ddp: Any) -> None:
    """Now, since the script may freeze parameters before the first forward pass."""
    if getattr(ddp, "reducer", None) is not None:
        _ddp_state(ddp.reducer, ddp)


def _wrap_construction(original: Any) -> Any:
    def construct(*args: Any, **kwargs: Any) -> None:
        model = _before_construction(original, args, kwargs)
        try:
            original(*args, **kwargs)
        except Exception:
            _after_refusal(model)
            raise
        _after_construction(args[0])

    return construct


def _begin_on(frame: FrameType, group: Any, tensors: Any, encoded: Encoded) -> CallHandle | None:
    state = guard.recorder and groups.state_of(guard.recorder, group)
    stream = state and tensors and state.stream(tensors[0].device.type)
    if not state or not stream:
        return None
    flags = 0 if torch_compat.torch().is_grad_enabled() else view.NO_GRAD
    return process_group.begin(state, stream, encoded, tensors[0].device, frame, flags)


@CALLS
def _begin_broadcast(
    frame: FrameType, /, process_group: Any, tensors: Any, buffer_size: int = 0, src: int = 0
) -> Any:
    is_state = torch_compat.is_syncing_state(frame.f_back)
    elements = sum([tensor.numel() for tensor in tensors])
    op = view.DDP_STATE if is_state else view.DDP_BUFFERS
    return _begin_on(
        frame, process_group, tensors, encode(view.Signature(op, "", elements, "", src))
    )


@CALLS
def _begin_verification(
    frame: FrameType, /, process_group: Any, params: Any, logger: Any = None
) -> CallHandle | None:
    return _begin_on(frame, process_group, params, _VERIFY)


def _blocking(begin: Any) -> Any:
    def wrap(original: Any) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            return completion.call_blocking(
                begin(sys._getframe(), *args, **kwargs), original, args, kwargs
            )

        return call

    return wrap


def _wrap_forward(original: Any) -> Any:
    """It runs on every step, as do the next two wrappers, so they spare the call of a decorator."""

    def prepare(reducer: Any) -> Any:
        try:
            ddp_state = _ddp_state(reducer)
            if ddp_state is not None:
                ddp_state.recorder.count_step(id(reducer))
        except Exception as error:
            CALLS.fail(error)
        return original(reducer)

    return prepare


def _wrap_arming(original: Any) -> Any:
    def prepare(reducer: Any, outputs: Any) -> Any:
        try:
            ddp_state = _ddp_state(reducer)
            if ddp_state is not None:
                if ddp_state.expects_backward:
                    _note_missing_pass(ddp_state, reducer)
                ddp_state.expects_backward = True
                ddp_state.recorder.flags |= BACKWARD_DUE
        except Exception as error:
            CALLS.fail(error)
        return original(reducer, outputs)

    return prepare


def _note_missing_pass(ddp_state: DdpState, reducer: Any) -> None:
    times, stream = reducer.get_backward_stats(), ddp_state.stream
    if times != ddp_state.ready_times and stream and guard.status.unused is None:
        guard.mark_incomplete(stream.channel.channel_group)  # a backward pass went unseen
    elif getattr(ddp_state.ddp(), "training", False):
        count = guard.status.skipped.count + 1 if guard.status.skipped else 1
        guard.status.skipped = facts.Skipped(count, ddp_state.recorder.step - 1)
        if count < 16 or count % 64 == 0:  # some programs do this on every step
            guard.publish_status()
    ddp_state.ready_times = times


def _begin_rebuild(reducer: Any, frame: FrameType) -> CallHandle | None:
    """DDP comes here in every forward pass with gradients, also under `no_sync`."""
    ddp_state = _ddp_state(reducer)
    if ddp_state is None:
        return None
    inputs = torch_compat.forward_arguments(frame.f_back)
    if inputs is not None:
        ddp_state.inputs = inputs
        for callback in on_forward:
            callback(ddp_state)
    if ddp_state.buckets_settled or not ddp_state.reductions:
        return None
    ddp_state.buckets_settled = True
    ddp = ddp_state.ddp()
    if ddp is None or ddp.find_unused_parameters or ddp.static_graph:
        return None
    return ddp_state.begin(_BUCKETS, frame)


@CALLS
def _note_refusal(error: BaseException) -> bool:
    unused = guard.status.unused
    if unused is None or "Expected to have finished reduction" not in str(error):
        return False
    guard.status.unused = facts.Unused(**{**vars(unused), "refused": True})
    guard.publish_status()
    return True


def _wrap_rebuild(original: Any) -> Any:
    def rebuild(self: Any) -> Any:
        handle = None
        try:
            handle = _begin_rebuild(self, sys._getframe())
        except Exception as error:
            CALLS.fail(error)
        try:
            rebuilt = original(self)
        except BaseException as error:
            if _note_refusal(error) and handle:
                CALLS(handle.withdraw)()
            elif handle:
                completion.fail([handle], error)
            raise
        if handle and rebuilt:
            completion.mark_returned([handle])
        elif handle:
            CALLS(handle.withdraw)()
        return rebuilt

    return rebuild


@CALLS
def _begin_reduction(frame: FrameType, reducer: Any, ddp: Any = None) -> CallHandle | None:
    """A static graph's first pass and a joined rank reduce outside any gradient hook."""
    ddp_state = _ddp_state(reducer, ddp)
    if ddp_state is None:
        return None
    ddp_state.reductions += 1
    ddp_state.expects_backward = False
    refresh_flags(ddp_state.recorder)
    return None if ddp_state.python_hook else ddp_state.begin(ddp_state.gradients, frame)


def _wrap_delayed_reduction(original: Any) -> Any:
    def reduce(self: Any) -> Any:
        result = completion.call_blocking(
            _begin_reduction(sys._getframe(), self), original, (self,), {}
        )
        ddp_state = ddp_states.get(id(self))
        if ddp_state is not None:
            ddp_state.ready_times = self.get_backward_stats()
        return result

    return reduce


def _wrap_muted(original: Any) -> Any:
    def call(self: Any) -> Any:
        if not groups.is_written_in_python(self.process_group):
            process_group.muted.add(threading.get_ident())
        try:
            return original(self)
        finally:
            process_group.muted.discard(threading.get_ident())

    return call


@CALLS
def _note_comm_hook(ddp: Any, *_: Any, **__: Any) -> None:
    ddp_state = _ddp_state(ddp.reducer, ddp) if hasattr(ddp, "reducer") else None
    if ddp_state is not None:
        ddp_state.python_hook = True


def install() -> None:
    distributed = torch_compat.distributed()
    wrapper, reducer = torch_compat.torch().nn.parallel.DistributedDataParallel, distributed.Reducer
    patch(distributed, torch_compat.BROADCAST_COALESCED, _blocking(_begin_broadcast))
    patch(distributed, torch_compat.VERIFY_PARAMETERS, _blocking(_begin_verification))
    patch(wrapper, "__init__", _wrap_construction)
    patch(wrapper, "register_comm_hook", before(_note_comm_hook))
    patch(wrapper, torch_compat.JOIN_USED_MAP, _wrap_muted)
    begin_joined = CALLS(lambda frame, ddp: _begin_reduction(frame, ddp.reducer, ddp))
    patch(wrapper, torch_compat.JOIN_GRADIENTS, _blocking(begin_joined))
    patch(reducer, "prepare_for_forward", _wrap_forward)
    patch(reducer, "prepare_for_backward", _wrap_arming)
    patch(reducer, torch_compat.REBUILD_BUCKETS, _wrap_rebuild)
    patch(reducer, torch_compat.DELAYED_REDUCTION, _wrap_delayed_reduction)
