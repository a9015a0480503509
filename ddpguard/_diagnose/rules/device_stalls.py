"""Explains a GPU that has not reached a call which its host has queued."""

from __future__ import annotations

from ddpguard._diagnose import wording
from ddpguard._diagnose.analysis import device_table, order
from ddpguard._diagnose.verdict import new_finding
from ddpguard._model import facts, host_names, view
from ddpguard._model.finding import Finding, Location
from ddpguard._model.ranks import name_ranks
from ddpguard._model.view import Call, Rank

_FIX = (
    "if the work between those lines is not meant to be this slow, look for an Xid error in that "
    "host's `dmesg` and check the GPU with `nvidia-smi`; if it is sound, a kernel never ends, and "
    "CUDA_LAUNCH_BLOCKING=1 makes the job stall on the line that launches it"
)


def _bounds(rank: Rank) -> tuple[Call | None, Call | None]:
    """Return the last call that the GPU has reached, and the first that it has not."""
    on_gpu = [call for call in rank.calls if call.gpu and not call.is_being_issued]
    ahead = next((call for call in on_gpu if not order.has_begun(call)), None)
    passed = [c for c in on_gpu if order.has_begun(c) and (not ahead or c.index < ahead.index)]
    return passed[-1] if passed else None, ahead


def _gpu_of(rank: Rank, call: Call | None) -> str:
    wait = rank.gpu_wait
    ordinal = call.gpu.device if call and call.gpu else wait.device if wait else 0
    uuid = device_table.uuid_of(rank, facts.Placement(ordinal, ""))
    gpu = next((g for g in rank.status.devices.gpus or () if uuid in (g.uuid, *g.instances)), None)
    name = f"GPU {gpu.index} ({gpu.name}, {uuid})" if gpu else f"GPU number {ordinal}"
    return f"{name} {host_names.GPU.format(host=rank.identity.host)}"


def _label(text: str, call: Call) -> str:
    step = wording.step_of(call)
    return f"{text} {wording.doing(call)}{step and f' of {step}'}"


def finding(stalled: list[Rank], waiting: str, waiters: list[Location]) -> Finding:
    """Build the finding. `waiting` says which ranks wait and how long, if any do."""
    numbers, places = wording.numbers(stalled), []
    evidence: list[str] = []
    for rank in sorted(stalled, key=lambda rank: rank.rank):
        passed, ahead = _bounds(rank)
        places += [(rank.rank, c.site, _label("the GPU got to", c)) for c in [passed] if c]
        places += [(rank.rank, c.site, _label("the GPU has not reached", c)) for c in [ahead] if c]
        if len(evidence) < wording.MOST_SIDES:
            evidence.append(f"rank {rank.rank} uses {_gpu_of(rank, ahead)}")
            error = rank.status.device_error
            evidence.append(error and f"rank {rank.rank} has met {error}")
    first = min(stalled, key=lambda rank: rank.rank)
    passed, ahead = _bounds(first)
    hosts = wording.verb(numbers, "its host", "their hosts")
    awaited = f"{wording.verb(numbers, 'waits', 'wait')} for" if first.gpu_wait else "queued"
    what = f"finished the work that {hosts} {awaited}"
    if ahead is not None:
        what = f"reached {wording.name_of(ahead)}, which {hosts} queued"
    latest = first.calls[-1] if first.calls else None
    if (
        latest is not None
        and ahead is not None
        and latest is not ahead
        and latest.state != view.DONE
    ):
        places.append((first.rank, latest.site, _label("the host last queued", latest)))
    evidence.append("the GPU is in work that was queued between those lines" if passed else "")
    gpus = wording.verb(numbers, "GPU of {} has", "GPUs of {} have").format(name_ranks(numbers))
    return new_finding(
        "device-stalled",
        f"the {gpus} not {what}{waiting and f'; {waiting}'}",
        numbers,
        wording.locate_all(places) + wording.locate_gpu_waits(stalled) + waiters,
        evidence,
        _FIX if passed else _FIX.replace("between those lines", "before that line"),
    )
