"""Works out how each rank spent its time, from when a group's members reached the same calls."""

from __future__ import annotations

import statistics

from ddpguard._diagnose import wording
from ddpguard._model.facts import Channel
from ddpguard._report.build.scene import Scene, Spot, counted
from ddpguard._report.render.picture import Selection, Time

_MOST_ROWS = 12


def times(scene: Scene) -> Selection[Time]:
    """Return a row for each rank, or of many ranks only the culprits and the two extremes."""
    met = _last_arrivals(scene)
    rows = [row for spot in scene.spots.values() if (row := _time(spot, met))]
    if len(rows) <= _MOST_ROWS:
        return Selection(rows)
    ordered = sorted(rows, key=lambda row: (not row.is_culprit, row.waited + row.stuck))
    median = wording.duration(statistics.median(row.waited + row.stuck for row in rows))
    rest = (
        f"These waited least and most, of {counted(len(rows), 'rank')}. "
        f"The median rank waited {median}."
    )
    return Selection(ordered[: _MOST_ROWS // 2] + ordered[-_MOST_ROWS // 2 :], rest)


def _last_arrivals(scene: Scene) -> dict[tuple[str, int], float]:
    """Return when the last member reached each call that all recorded members still have."""
    arrivals: dict[tuple[str, int], list[float]] = {}
    channels: dict[str, Channel] = {}
    for spot in scene.spots.values():
        for call in spot.rank.calls:
            channels[call.channel.key] = call.channel
            arrivals.setdefault((call.channel.key, call.position), []).append(call.at)
    needed = {
        key: 2 if channel.target is not None else len(scene.spots.keys() & channel.members)
        for key, channel in channels.items()
    }
    return {call: max(ats) for call, ats in arrivals.items() if len(ats) >= needed[call[0]]}


def _time(spot: Spot, met: dict[tuple[str, int], float]) -> Time | None:
    rank = spot.rank
    # A record also keeps the latest call of each channel, however old.
    recent = (call for call in rank.calls if call.index > rank.total_calls - len(rank.calls))
    spans = sorted(
        (call.at, met[call.channel.key, call.position])
        for call in recent
        if (call.channel.key, call.position) in met and not (spot.wait and call is spot.wait.call)
    )
    if not spans and spot.wait is None:
        return None
    stuck = (spot.waited or 0.0) if spot.wait else 0.0
    end = spot.wait.call.at if spot.wait else max(rank.now, rank.calls[-1].at)
    start = covered = spans[0][0] if spans else end
    waited = 0.0
    for arrival, last in spans:  # asynchronous calls overlap
        waited += max(0.0, min(last, end) - max(arrival, covered))
        covered = max(covered, last)
    return Time(spot.number, spot.is_culprit, max(0.0, end - start - waited), waited, stuck)
