"""What the guard adds to a training step, finely enough to show one percent.

Two launches of one job differ by more than that. So here one job takes short turns with and without
the hooks. The guard's threads and monitor run on through both, so their processor time is measured
apart and added whole, as if every rank stood still while any of them ran.
"""

import os
import random
import statistics
import sys
import time
from pathlib import Path

from harness import RANKS, Job

MINUTES = float(os.environ.get("BENCH_MINUTES", "5"))
LAUNCHES, WARM_UP, TURN_SECONDS = 2, 8, 0.08
STRETCH = 30  # seconds: the ranks post often for that long, and then twice in each


def background_seconds(job, threads):
    ranks = {rank.pid for rank in job.ranks}
    monitor = [t.id for p in job.processes() if p.pid not in ranks for t in p.threads()]
    assert monitor and len(threads) == RANKS, "a part of the guard is not running"
    tasks = [*threads, *monitor]
    return sum(int(Path(f"/proc/{n}/schedstat").read_text().split()[0]) for n in tasks) / 1e9


def steps_in(job, seconds):
    return max(1, round(seconds / statistics.median(job.ask(3))))


def background_share(job):
    """With the hooks on throughout, since without them the job would look idle to the guard."""
    threads = [int(word) for line in job.ask_all("threads") for word in line.split()]
    began, before = time.monotonic(), background_seconds(job, threads)
    steps = steps_in(job, 2)
    while time.monotonic() - began < STRETCH:
        job.ask(steps)
    return (background_seconds(job, threads) - before) / (time.monotonic() - began)


def take_turns(job, seconds, rng):
    """Each round's step times without the hooks and with them."""
    steps = steps_in(job, TURN_SECONDS)
    rounds, began = [], time.monotonic()
    while time.monotonic() - began < seconds:
        order = [on for _ in range(4 * steps) for on in rng.sample((0, 1), 2)]
        times = job.ask(f"turns {steps} {''.join(map(str, order))}")
        turns = [times[n : n + steps] for n in range(0, len(times), steps)]
        for n in range(0, len(order), 2):
            rounds.append(turns[n : n + 2][:: -1 if order[n] else 1])
    return rounds


def mean(rounds):
    """Of all the steps, so that the rare ones with a sample count in full."""
    without, with_hooks = (sum(map(sum, side)) for side in zip(*rounds))
    return with_hooks / without


def median(rounds):
    """Round by round, since the machine's speed drifts."""
    return statistics.median(statistics.median(on) / statistics.median(off) for off, on in rounds)


def interval(rounds, statistic, rng):
    """It holds 95% of the ratios of resampled rounds."""
    ratios = [statistic(rng.choices(rounds, k=len(rounds))) for _ in range(400)]
    low, *_, high = statistics.quantiles(ratios, n=40)
    return low, high


def measure(task):
    rng, rounds, early, later = random.Random(0), [], [], []
    for _ in range(LAUNCHES):
        with Job(task, "guarded", RANKS, BENCH_SWITCH="1") as job:
            job.read()
            job.ask(WARM_UP)
            early.append(background_share(job))
            rounds += take_turns(job, MINUTES * 60 / LAUNCHES, rng)
            later.append(background_share(job))
    share = statistics.mean(later)
    usual = statistics.median(t for without, _ in rounds for t in without)
    print(f"{task}: {usual * 1000:.1f} ms, {len(rounds)} rounds")
    print(f"  threads and monitor {share:.2%}; {statistics.mean(early):.2%} at the start")
    for statistic in (mean, median):
        hooks, (low, high) = statistic(rounds), interval(rounds, statistic, rng)
        print(
            f"  {statistic.__name__:<6} hooks {hooks:.4f}x, in all {hooks + share:.4f}x "
            f"({low + share:.4f} to {high + share:.4f})",
            flush=True,
        )


for task in sys.argv[1:] or ("step", "large"):
    measure(task)
