"""Finds a rank that keeps the others waiting, step after step."""

from __future__ import annotations

import statistics
from typing import Callable, Dict, Iterator

from ddpguard._diagnose import wording
from ddpguard._diagnose.rules.silent import replicas
from ddpguard._diagnose.rules.silent.replicas import Replicas
from ddpguard._diagnose.verdict import new_finding
from ddpguard._model.finding import Finding
from ddpguard._model.ranks import name_ranks
from ddpguard._model.training import StepTiming
from ddpguard._model.view import Job

Run = Dict[int, StepTiming]  # by rank

_LEAST_SECONDS, _LEAST_SHARE = 0.01, 0.2  # of each step
_FEWEST_RUNS, _LASTS_SECONDS, _LASTS_RUNS = 3, 4.0, 12


def _late(run: Run) -> set[int]:
    """Return the ranks that wait far less than the rest, not counting turns on a shared core."""
    usual = statistics.median_high(timing.waited for timing in run.values())
    starved = max(timing.starved for timing in run.values())
    return {
        number
        for number, timing in run.items()
        if usual - timing.waited - starved >= max(_LEAST_SECONDS, _LEAST_SHARE * timing.mean)
    }


def findings(job: Job) -> Iterator[Finding]:
    for group in replicas.find(job):
        if len(group.ranks) < 2 or any(
            r.training.paced != group.weights[0].key for r in group.ranks
        ):
            continue
        table: dict[int, dict[int, StepTiming]] = {}
        for rank in group.ranks:
            for timing in rank.training.paces:
                table.setdefault(timing.reductions, {})[rank.rank] = timing
        runs = [row for _, row in sorted(table.items()) if len(row) == len(group.ranks)]
        yield from (_finding(group, late, streak) for late, streak in _streaks(runs))


def _streaks(runs: list[Run]) -> Iterator[tuple[set[int], list[Run]]]:
    """Yield each late rank once, together with those whose lateness became lasting with it."""
    began: dict[int, int] = {}
    named: set[int] = set()
    for end, run in enumerate(runs):
        began = {number: began.get(number, end) for number in _late(run) - named}
        late = {number for number, start in began.items() if _is_lasting(runs[start : end + 1])}
        if late:
            named |= late
            yield late, runs[max(began[number] for number in late) : end + 1]


def _is_lasting(streak: list[Run]) -> bool:
    timings = [next(iter(run.values())) for run in streak]
    seconds = sum(timing.mean * timing.steps for timing in timings)
    return len(streak) >= _FEWEST_RUNS and (seconds >= _LASTS_SECONDS or len(streak) >= _LASTS_RUNS)


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1000:.0f} ms" if seconds < 2 else wording.duration(seconds)


def _finding(group: Replicas, late: set[int], runs: list[Run]) -> Finding:
    others = set(runs[0]).difference(late, *map(_late, runs)) or set(runs[0]) - late

    def typical(measure: Callable[[StepTiming], float], of_late: bool) -> float:
        timings = (run[number] for run in runs for number in (late if of_late else others))
        return statistics.median(map(measure, timings))

    def excess(measure: Callable[[StepTiming], float]) -> float:
        return typical(measure, True) - typical(measure, False)

    delay, step = -excess(lambda timing: timing.waited), typical(lambda timing: timing.mean, True)
    where = "the time goes into compute"
    fix = (
        "if its batches are larger, balance them; if not, look for a throttled or shared GPU or "
        "CPU on its host (`nvidia-smi -q -d PERFORMANCE`)"
    )
    if excess(lambda timing: timing.loading) >= delay / 2:
        own, usual = (typical(lambda timing: timing.loading, side) for side in (True, False))
        where = (
            f"the time goes into data loading: {_milliseconds(own)} a step, against "
            f"{_milliseconds(usual)} on the others"
        )
        fix = "give its DataLoader more workers, and check its disk, its cores and its shard"
    elif excess(lambda timing: timing.between) >= delay / 2:
        where = (
            "the time goes between backward and the next forward, outside any DataLoader: the "
            "script's own data loading, logging or optimizer, not the model's compute"
        )
        fix = "move work that only this rank does off the training thread, or do it less often"
    first, last = runs[0][min(late)], runs[-1][min(late)]
    return new_finding(
        "straggler",
        f"{name_ranks(late)} {wording.verb(list(late), 'keeps', 'keep')} the others waiting for "
        f"{_milliseconds(delay)} of each {_milliseconds(step)} step: "
        f"{min(1.0, delay / max(step, 1e-9)):.0%} of the job's time is lost",
        late,
        wording.locate(others, group.weights[0].site, "waits"),
        [where, f"measured from step {max(1, first.step - first.steps + 1)} to {last.step}"],
        fix,
    )
