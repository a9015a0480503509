"""Builds the table of what the ranks are doing, with alike ranks in one row."""

from __future__ import annotations

from ddpguard._diagnose import wording
from ddpguard._diagnose.analysis import device_table
from ddpguard._model import view
from ddpguard._model.ranks import format_ranges, name_ranks
from ddpguard._report.build.scene import Scene, Spot, innermost, numbers
from ddpguard._report.render.picture import Activity, Selection


def activities(scene: Scene, most: int) -> Selection[Activity]:
    classes, rest = scene.group_alike(
        lambda spot: (spot.rank.step, spot.phase, _collective(spot), scene.place(spot.site)), most
    )
    return Selection([_row(scene, alike) for alike in classes], rest)


def _collective(spot: Spot) -> str:
    if spot.wait is None:
        return ""
    has_failed = spot.wait.call.state == view.FAILED
    return wording.doing(spot.wait.call) + (", failed" if has_failed else "")


def _row(scene: Scene, alike: list[Spot]) -> Activity:
    first, frame = alike[0], innermost(alike[0].site)
    hosts = list(dict.fromkeys(spot.rank.identity.host for spot in alike))
    ordinals = sorted({p.ordinal for spot in alike if (p := device_table.chosen(spot.rank))})
    waited = [seconds for spot in alike if (seconds := spot.waited) is not None]
    ends = dict.fromkeys(wording.duration(pick(waited)) for pick in (min, max) if waited)
    return Activity(
        ranks=name_ranks(numbers(alike)),
        is_culprit=first.is_culprit,
        hosts=wording.listed(hosts, 2),
        gpus=f"cuda:{format_ranges(ordinals)}" if ordinals else "",
        step=str(first.rank.step or ""),
        phase=first.phase,
        collective=_collective(first),
        waiting=" to ".join(ends),
        line=scene.place(first.site),
        source=frame.text if frame else "",
    )
