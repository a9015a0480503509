"""Builds the table of which host and GPU each rank runs on."""

from __future__ import annotations

from ddpguard._diagnose import wording
from ddpguard._diagnose.analysis import device_table
from ddpguard._report.build.scene import Scene, Spot
from ddpguard._report.render.picture import RankPlacement


def placements(scene: Scene) -> list[RankPlacement]:
    found = list(map(_placement, scene.spots.values()))
    on_gpus = (row for row in found if row.uuid)
    for same in wording.grouped(on_gpus, lambda row: (row.host, row.uuid)).values():
        for row in same if len(same) > 1 else ():
            row.remark = f"shared by {len(same)} ranks"
    return sorted(found, key=lambda row: (not row.is_culprit, not row.remark))


def _placement(spot: Spot) -> RankPlacement:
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
