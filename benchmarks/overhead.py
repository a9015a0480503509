"""What the guard costs a job: time, memory and disk; and how soon its verdict comes.

All variants of a job are alive at once and take turns, in shuffled order. Those that wait are
stopped, monitor included, so each pays for its own background work and no other's.
"""

import contextlib
import os
import random
import statistics
import subprocess
import sys
import time

from harness import RANKS, VARIANTS, Job, spread

LAUNCHES, ROUNDS, TURN_SECONDS = int(os.environ.get("BENCH_LAUNCHES", "3")), 8, 1.0


def paired(task):
    rng, turns = random.Random(0), {name: [] for name in VARIANTS}
    for _ in range(LAUNCHES):
        with contextlib.ExitStack() as stack:
            jobs = {name: stack.enter_context(Job(task, name, RANKS)) for name in VARIANTS}
            jobs = {name: job for name, job in jobs.items() if job.read() and job.ask(10)}
            members = {name: job.processes() for name, job in jobs.items()}
            count = max(3, int(TURN_SECONDS / statistics.median(jobs["unguarded"].ask(5))))
            [process.suspend() for processes in members.values() for process in processes]
            for _ in range(ROUNDS):
                for name in rng.sample(list(jobs), len(jobs)):
                    [process.resume() for process in members[name]]
                    turns[name].append(jobs[name].ask(count))
                    [process.suspend() for process in members[name]]
    base = turns.pop("unguarded")
    typical = statistics.median(map(statistics.median, base)) * 1000
    print(f"{task}: unguarded median {typical:.3f} ms; ratios of {len(base)} paired turns")
    for name, measured in turns.items():
        ratios = [
            f"{statistic.__name__} "
            f"{spread([statistic(m) / statistic(b) for m, b in zip(measured, base)], 'x')}"
            for statistic in ((statistics.mean, statistics.median) if measured else ())
        ]
        print(f"  {name:<9} {', '.join(ratios) or 'crashed'}")


def start_up():
    added = []
    for _ in range(7):
        times = {}
        for name in ("unguarded", "guarded"):
            with Job("scalar", name, 1) as job:
                (times[name],) = job.read()
        added.append(times["guarded"] - times["unguarded"])
    print(f"added start-up: {spread(added, ' s')}")


def footprint():
    with Job("scalar", "unguarded", 1) as bare, Job("scalar", "guarded", 1) as job:
        bare.read(), job.read(), bare.ask(20_000)
        base, done = bare.processes()[0].memory_info().rss, 0
        for total in (20_000, 1_000_000):
            job.ask(total - done)
            done = total
            sizes = {p.pid: p.memory_info().rss for p in job.processes()}
            rank = sizes.pop(job.ranks[0].pid) - base
            disk = sum(path.stat().st_size for path in job.folder.rglob("*") if path.is_file())
            print(
                f"after {total:,} calls: rank +{rank / 1e6:.1f} MB, disk {disk / 1e6:.1f} MB, "
                f"the host's monitor {sum(sizes.values()) / 1e6:.1f} MB"
            )


def latency():
    for hosts in (False, True):
        delays = []
        for _ in range(11):
            with Job("scalar", "guarded", 2, hosts, subprocess.PIPE) as job:
                job.read()
                until = time.monotonic() + 4 + random.random()
                while time.monotonic() < until:  # a settled job in full flow is looked at least
                    job.ask(20)
                (fault,) = job.ask("fault")
                for rank in job.ranks if hosts else ():
                    next(line for line in rank.stderr if line.startswith("error["))
                while not hosts and "finding" not in "".join(
                    p.read_text() for p in job.folder.rglob("events.jsonl")
                ):
                    time.sleep(0.01)
                delays.append(time.monotonic() - fault)
        print(
            f"fault to verdict, {'two hosts' if hosts else 'one host'}: {spread(delays, ' s', 2)}"
        )


PARTS = {
    "step": lambda: paired("step"),
    "large": lambda: paired("large"),
    "scalar": lambda: paired("scalar"),
    "start-up": start_up,
    "footprint": footprint,
    "latency": latency,
}
for part in sys.argv[1:] or PARTS:
    PARTS[part]()
    sys.stdout.flush()
