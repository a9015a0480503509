"""Finds the first call on which the members of a group disagree."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Iterator

from ddpguard._model import facts, view
from ddpguard._model.majority import grouped
from ddpguard._model.view import Call, Job, Rank


@dataclass
class Side:
    """Ranks that made the same call."""

    entries: list[tuple[Rank, Call]]

    @property
    def call(self) -> Call:
        return self.entries[0][1]

    @property
    def ranks(self) -> list[int]:
        return sorted(rank.rank for rank, _ in self.entries)


@dataclass
class Disagreement:
    sides: list[Side]  # the smallest first

    @property
    def entries(self) -> list[tuple[Rank, Call]]:
        return [entry for side in self.sides for entry in side.entries]

    @property
    def is_about_dtype_alone(self) -> bool:
        """Return whether all sides send equally many bytes, so that the call does complete."""
        sent = [call.signature.as_sent_by(call.channel.backend) for _, call in self.entries]
        is_message = self.sides[0].call.channel.target is not None
        return len({each[1:3] if is_message else each.must_match for each in sent}) == 1 and (
            len({each[1:3] for each in sent}) == 1
        )


def _sound_calls(rank: Rank, with_pending: bool) -> Iterator[Call]:
    """Yield the calls that are no effect of SIGTERM, or of a failure that still stands."""
    handling = rank.status.handling
    for call in rank.calls:
        if call.flags & view.HANDLING and handling is not None and handling.from_backend:
            continue
        if call.site.on_sigterm:
            return
        yield call
        if call.state == view.FAILED:
            return
    if with_pending and rank.backward is not None:
        yield rank.backward


@view.once_per_job
def by_position(job: Job) -> dict[tuple[str, int], list[tuple[Rank, Call]]]:
    # On gloo a mismatch can abort a process before the ranks in backward have got to their wait.
    aborted = any(rank.death and rank.death.signal == "SIGABRT" for rank in job.ranks)
    table: dict[tuple[str, int], list[tuple[Rank, Call]]] = {}
    for rank in job.by_rank.values():
        for call in _sound_calls(rank, aborted):
            table.setdefault((call.channel.key, call.position), []).append((rank, call))
    return table


def _are_bytes_on_purpose(calls: list[Call]) -> bool:
    """Return whether one side passes a tensor's raw bytes, which is all that the backend sends."""
    sent = {call.signature.as_sent_by(call.channel.backend)[1:5] for call in calls}
    dtypes = {call.signature.dtype for call in calls}
    return len(sent) == 1 and len(dtypes) == 2 and not dtypes.isdisjoint(("uint8", "int8"))


def _p2p_conflict(job: Job, entries: list[tuple[Rank, Call]]) -> bool:
    calls = {call.signature.op: (rank, call) for rank, call in entries}
    if len(calls) != 2:
        return False
    (receiver, recv), (_, send) = calls["recv"], calls["send"]
    if any(map(facts.is_from_any_rank, receiver.positions)):  # positions no longer pair them
        return False
    if _are_bytes_on_purpose([send, recv]):
        return False
    sent, room = send.signature.elements or 0, recv.signature.elements or 0
    if sent and room and send.signature.dtype != recv.signature.dtype:
        return True
    return sent != room if recv.channel.backend == "nccl" else sent > room


def _sides(entries: list[tuple[Rank, Call]]) -> list[Side]:
    pending = [entry for entry in entries if entry[1].index == 0]  # DDP's gradient calls to come
    calls = [entry for entry in entries if entry[1].index]
    if len({call.digest for _, call in calls}) > 1:
        return []  # they parted earlier
    is_one_op = len({call.signature.op for _, call in entries}) == 1
    if is_one_op and _are_bytes_on_purpose([call for _, call in calls]):
        return []
    # The sizes of an all_to_all must agree only if no rank gives splits of its own.
    is_even = all(call.signature.reduce_op == view.EQUAL_SPLITS for _, call in calls)
    alike = grouped(calls, lambda e: e[1].signature[:3] if is_even else e[1].signature.must_match)
    sides = list(map(Side, alike.values()))
    if pending and not any(
        call.flags & view.IN_BACKWARD and call.signature.op != view.DDP_GRADIENTS
        for _, call in calls
    ):
        gradients = [side for side in sides if side.call.signature.op == view.DDP_GRADIENTS]
        if gradients:
            gradients[0].entries += pending
        else:
            sides.append(Side(pending))
    return sorted(sides, key=lambda side: (len(side.entries), side.ranks))


@view.once_per_job
def find(job: Job) -> list[Disagreement]:
    """Return the first disagreement on each channel, the earliest first."""
    found: dict[str, Disagreement] = {}
    for (key, _), entries in by_position(job).items():
        first = entries[0][1]
        if len(entries) < 2 or job.is_incomplete(first.channel):
            continue
        if first.channel.target is not None:
            conflict = _p2p_conflict(job, entries)
            sides = [Side([entry]) for entry in entries] if conflict else []
        elif all(call.signature == first.signature for _, call in entries):
            continue
        else:
            sides = _sides(entries)
        if len(sides) > 1 and (
            key not in found or first.position < found[key].sides[0].call.position
        ):
            found[key] = Disagreement(sides)
    # By each rank's own order of calls, since the clocks of two hosts cannot be compared.
    return sorted(found.values(), key=lambda d: min(call.index or 1 << 62 for _, call in d.entries))


@view.once_per_job
def out_of_step(job: Job) -> dict[str, list[tuple[Rank, Call]]]:
    """Return the channels whose members differ on some earlier call, seen or not."""
    return {
        key: entries
        for (key, _), entries in by_position(job).items()
        if entries[0][1].channel.target is None
        and len({call.digest for _, call in entries if call.index}) > 1
        and not job.is_incomplete(entries[0][1].channel)
    }


def unexplained_spans(job: Job) -> dict[str, tuple[int, ...]]:
    """Return, for channels whose members parted on an unseen call, the positions around it."""
    parted = set(out_of_step(job)) - {found.sides[0].call.channel.key for found in find(job)}
    spans = {key: [0, 1 << 62] for key in sorted(parted)[:4]}
    for (key, position), entries in by_position(job).items() if spans else ():
        if key in spans and len({call.digest for _, call in entries if call.index}) > 1:
            spans[key][1] = min(spans[key][1], position)
        elif key in spans and len(entries) == len(entries[0][1].channel.members):
            spans[key][0] = max(spans[key][0], position)
    return {key: (low, high) for key, (low, high) in spans.items()}
