"""Works out which physical GPU a CUDA ordinal means."""

from __future__ import annotations

from ddpguard._diagnose import wording
from ddpguard._model import host_names
from ddpguard._model.facts import Gpu, Placement
from ddpguard._model.view import Job, Rank

_MOST_ROWS = 16


def visible(gpus: tuple[Gpu, ...], variable: str | None) -> list[str]:
    """Return the UUIDs by ordinal. Like CUDA, stop at the first entry that names no device."""
    by_index = [(gpu.index, gpu.instances[0] if gpu.instances else gpu.uuid) for gpu in gpus]
    if variable is None:
        return [uuid for _, uuid in by_index]
    known = [uuid for gpu in gpus for uuid in (gpu.uuid, *gpu.instances)]
    found: list[str] = []
    for entry in map(str.strip, variable.split(",")):
        if entry.isdigit():
            matches = [uuid for index, uuid in by_index if index == int(entry)]
        elif entry.startswith("MIG-GPU-"):  # the older spelling, which NVML does not list
            matches = [entry]
        else:
            matches = [uuid for uuid in known if entry and uuid.startswith(entry)]
        if len(matches) != 1:
            break
        if matches[0] in found:
            return []
        found += matches
    return found


def visible_to(rank: Rank) -> list[str] | None:
    devices = rank.status.devices
    return None if devices.gpus is None else visible(devices.gpus, devices.visible)


def uuid_of(rank: Rank, placement: Placement) -> str | None:
    uuids = visible_to(rank) or []
    return uuids[placement.ordinal] if placement.ordinal < len(uuids) else None


def chosen(rank: Rank) -> Placement | None:
    """Return the placement that counts: one that ended the rank, one in use, or the latest."""
    placements = rank.status.devices.placements
    if placements and placements[-1].failed:
        return placements[-1]
    return next(
        (p for p in reversed(placements) if p.committed), placements[-1] if placements else None
    )


def rows(ranks: list[Rank]) -> list[str]:
    lines = []
    for rank in sorted(ranks, key=lambda rank: rank.rank)[:_MOST_ROWS]:
        placement, environ = chosen(rank), rank.identity.environ
        uuid = placement and uuid_of(rank, placement)
        gpu = (
            f"cuda:{placement.ordinal} = {uuid or 'no such GPU'}"
            if placement
            else "no GPU chosen yet"
        )
        if placement and rank.status.devices.gpus is None:
            gpu = f"cuda:{placement.ordinal}"
        local = environ.get("LOCAL_RANK") or environ.get("SLURM_LOCALID") or "?"
        place = host_names.GPU_ROW.format(host=rank.identity.host)
        lines.append(f"rank {rank.rank:<3} {place} {local:<2} {gpu}")
    if any(rank.status.devices.gpus is None for rank in ranks):
        lines.append("NVML is absent, so GPU identity and memory were not checked")
    return lines


def neighbours(job: Job, rank: Rank) -> list[Rank]:
    return [other for other in job.by_rank.values() if other.identity.host == rank.identity.host]


def memory(job: Job, rank: Rank) -> list[str]:
    gpus = rank.status.devices.gpus
    if gpus is None:
        return ["NVML is absent, so the GPUs' memory is not known"]
    users = wording.grouped(neighbours(job, rank), lambda r: (p := chosen(r)) and uuid_of(r, p))
    return [
        f"GPU {gpu.index} ({gpu.name}): {wording.size(gpu.used)} of "
        f"{wording.size(gpu.total)} in use"
        + "".join(f", rank {other.rank}" for other in users.get(gpu.uuid, []))
        for gpu in gpus[:_MOST_ROWS]
    ]
