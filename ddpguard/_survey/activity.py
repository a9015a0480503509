"""The table of what the ranks are doing, with alike ranks in one row."""

from __future__ import annotations

from ddpguard._diagnose import device_table, words
from ddpguard._present.picture import Activity, Selection
from ddpguard._ranks import fold, name_ranks
from ddpguard._record import view
from ddpguard._survey.scene import Scene, Spot, innermost, numbers


def activities(scene: Scene, most: int) -> Selection[Activity]:
    classes, rest = scene.fold(
        lambda spot: (spot.rank.step, spot.phase, _collective(spot), scene.place(spot.site)), most
    )
    return Selection([_row(scene, alike) for alike in classes], rest)


def _collective(spot: Spot) -> str:
    if spot.wait is None:
        return ""
    has_failed = spot.wait.call.state == view.FAILED
    return words.doing(spot.wait.call) + (", failed" if has_failed else "")


def _row(scene: Scene, alike: list[Spot]) -> Activity:
    first, frame = alike[0], innermost(alike[0].site)
    hosts = list(dict.fromkeys(spot.rank.identity.host for spot in alike))
    ordinals = sorted({p.ordinal for spot in alike if (p := device_table.chosen(spot.rank))})
    waited = [seconds for spot in alike if (seconds := spot.waited) is not None]
    ends = dict.fromkeys(words.duration(pick(waited)) for pick in (min, max) if waited)
    return Activity(
        ranks=name_ranks(numbers(alike)),
        is_culprit=first.is_culprit,
        hosts=words.listed(hosts, 2),
        gpus=f"cuda:{fold(ordinals)}" if ordinals else "",
        step=str(first.rank.step or ""),
        phase=first.phase,
        collective=_collective(first),
        waiting=" to ".join(ends),
        line=scene.place(first.site),
        source=frame.text if frame else "",
    )
