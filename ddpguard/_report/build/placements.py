"""Which host and GPU each rank runs on."""

from __future__ import annotations

from ddpguard._diagnose.analysis import device_table
from ddpguard._diagnose import wording
from ddpguard._report.render.picture import RankPlacement
from ddpguard._report.build.scene import Scene
from ddpguard._report.build.scene import Spot


def seats(scene: Scene) -> list[RankPlacement]:
    found = list(map(_seat, scene.spots.values()))
    on_gpus = (seat for seat in found if seat.uuid)
    for same in wording.grouped(on_gpus, lambda seat: (seat.host, seat.uuid)).values():
        for seat in same if len(same) > 1 else ():
            seat.remark = f"shared by {len(same)} ranks"
    return sorted(found, key=lambda seat: (not seat.is_culprit, not seat.remark))


def _seat(spot: Spot) -> RankPlacement:
    rank, environ = spot.rank, spot.rank.identity.environ
    placement, gpus = device_table.chosen(rank), rank.status.devices.gpus
    uuid = (device_table.uuid_of(rank, placement) if placement else None) or ""
    is_missing = placement is not None and gpus is not None and not uuid
    return RankPlacement(
        rank=spot.number,
        is_culprit=spot.is_culprit,
        host=rank.identity.host,
        local_rank=environ.get("LOCAL_RANK") or environ.get("SLURM_LOCALID", ""),
        device=f"cuda:{placement.ordinal}" if placement else "",
        uuid=uuid,
        model=next((gpu.name for gpu in gpus or () if uuid in (gpu.uuid, *gpu.instances)), ""),
        remark="no such GPU" if is_missing else "",
    )
