"""What the guard adds to the host's time on torch's NCCL path, to within microseconds.

It needs a CUDA build of torch. Two ranks run on the stand-in GPUs, whose kernels and collectives
take no time. With BENCH_GPU=1, one rank runs on a real GPU; FSDP2 then has nothing to gather.

Each variant is a long-lived job. The jobs take short turns in shuffled order, while the others are
suspended with their monitors, and the turns of one round are compared. A resumed job's timers are
all overdue, so a turn has an untimed lead-in, and cannot show how often the heartbeat thread runs.
That thread's processor time is therefore taken out of the turns, measured in an unbroken stretch,
and added whole, as if it held the GIL throughout. The monitor, another process, is shown apart.
"""

import argparse
import contextlib
import os
import random
import signal
import statistics
import sys
import tempfile
import time
from pathlib import Path

from harness import RANKS, Job

ROOT = Path(__file__).resolve().parents[1]
TURN, LEAD_IN, STRETCH = 0.05, 0.015, 2.0  # seconds
WORKLOADS = {  # the title, and the calls that warm it up
    "sync": ("scalar all_reduce", 3000),
    "async": ("scalar all_reduce, async with wait", 3000),
    "ddp": ("DDP step", 200),
    "fsdp2": ("FSDP2 step", 10),
}
NO_RECORDER = {"TORCH_FR_BUFFER_SIZE": "0"}
BASE = "unguarded"


def variants(checkout, before):
    """Return each variant's environment. Flight Recorder is on unless the name says otherwise."""

    def guarded(path):
        return {"BENCH_CHECKOUT": str(path.resolve()), "PYTHONPATH": str(path.resolve())}

    return {
        BASE: {},
        "again": {},  # unguarded once more: its difference is the method's own error
        "unguarded-no-fr": NO_RECORDER,
        "guarded": guarded(checkout),
        "guarded-no-fr": {**guarded(checkout), **NO_RECORDER},
        "DETAIL": {"TORCH_DISTRIBUTED_DEBUG": "DETAIL"},
        **({"before": guarded(before)} if before else {}),
    }


def devices(folder):
    if os.environ.get("BENCH_GPU"):
        return {}
    from support import standin

    listed = ",".join(map(str, range(RANKS)))
    instant = {"STANDIN_INSTANT": "1", "STANDIN_INIT_SECONDS": "0", "CUDA_VISIBLE_DEVICES": listed}
    return {**standin.environment(RANKS, folder), **instant}


class Contestant(Job):
    """One variant's job. After `settle`, it is suspended except inside `running`."""

    program = Path(__file__).with_name("host_workload.py")

    def __init__(self, name, env, folder):
        self.name, self._log, self._members = name, folder / "log", []
        self.is_guarded = "BENCH_CHECKOUT" in env
        env = {"PYTHONHASHSEED": "0", "NCCL_SOCKET_IFNAME": "lo", **devices(folder), **env}
        with open(self._log, "w") as log:
            super().__init__("nccl", BASE, RANKS, stderr=log, **env)

    def fail(self, problem):
        sys.exit(f"{self.name}: {problem}\n{self._log.read_text()[-3000:]}")

    def settle(self):
        if not self.read():
            self.fail("the job did not start")
        self._members = self.processes()
        for process in self._members:
            process.suspend()

    @contextlib.contextmanager
    def running(self):
        for process in self._members:
            process.resume()
        yield
        for process in self._members:
            process.suspend()

    def time(self, workload, lead_in, count):
        """Return the ranks' mean seconds for a call, and the heartbeat thread's part of them."""
        lines = self.ask_all(f"{workload} {lead_in} {count}")
        if not all(lines):
            self.fail("the job has crashed")
        return [statistics.mean(map(float, column)) for column in zip(*map(str.split, lines))]

    def monitor_seconds(self):
        ranks = {rank.pid for rank in self.ranks}
        threads = [t.id for p in self._members if p.pid not in ranks for t in p.threads()]
        if not threads:
            self.fail("the monitor is not running")
        return sum(int(Path(f"/proc/{n}/schedstat").read_text().split()[0]) for n in threads) / 1e9

    def background_shares(self, workload, usual):
        """Return the shares of the time that a heartbeat thread and the monitor run."""
        if not self.is_guarded:
            return 0.0, 0.0
        began, monitor = time.monotonic(), self.monitor_seconds()
        seconds, beats = self.time(workload, 0, max(1, round(STRETCH / usual)))
        return beats / seconds, (self.monitor_seconds() - monitor) / (time.monotonic() - began)

    def check(self):
        said = self._log.read_text()
        if any(words in said for words in ("is off", "turned itself off", "error[")):
            self.fail("not every check was on to the end")


def take_turns(jobs, workload, options, rng):
    """Return each round's seconds for a call by variant, and each variant's background shares."""
    counts, shares = {}, {}
    warm_up = round(WORKLOADS[workload][1] * options.warm_up)
    for job in jobs:
        with job.running():
            usual, _ = job.time(workload, 2, max(3, warm_up))
            counts[job] = max(1, round(LEAD_IN / usual)), max(1, round(TURN / usual))
            shares[job.name] = job.background_shares(workload, usual)
    rounds, until = [], time.monotonic() + options.seconds * len(jobs) / options.launches
    while time.monotonic() < until or len(rounds) < 3:
        rounds.append({})
        for job in rng.sample(jobs, len(jobs)):
            with job.running():
                seconds, beats = job.time(workload, *counts[job])
            rounds[-1][job.name] = (seconds - beats) / (1 - shares[job.name][0])
    return rounds, shares


def launch(chosen, options, rng):
    with contextlib.ExitStack() as stack:
        jobs = []
        for name, env in chosen.items():
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            jobs.append(stack.enter_context(Contestant(name, env, folder)))
            jobs[-1].settle()
        measured = {name: take_turns(jobs, name, options, rng) for name in options.workloads}
        for job in jobs:
            job.check()
    return measured


def estimate(launches, statistic, rng):
    """Return the statistic in microseconds, with the range of 95% of its resampled values.

    Launches are resampled as well as rounds, since two launches of one job differ.
    """

    def resampled():
        picked = rng.choices(launches, k=len(launches))
        return statistic([value for each in picked for value in rng.choices(each, k=len(each))])

    low, *_, high = statistics.quantiles([resampled() for _ in range(400)], n=40)
    middle = statistic([value for each in launches for value in each])
    return f"{middle * 1e6:+.1f} ({low * 1e6:+.1f} to {high * 1e6:+.1f})"


def show(workload, measured, rng):
    launches, shares = zip(*measured)
    rounds, names = [each for launch in launches for each in launch], list(shares[0])
    usual = statistics.median(each[BASE] for each in rounds) * 1e6
    print(f"{WORKLOADS[workload][0]}: {usual:.1f} us unguarded, {len(rounds)} rounds")
    row = "  {:<34} {:>6}  {:<30} {:<30} {:>9} {:>7}".format
    print(row("", "ratio", "added us, median", "added us, mean", "heartbeat", "monitor"))
    pairs = [(name, BASE) for name in names if name != BASE]
    pairs += [("guarded-no-fr", "unguarded-no-fr"), ("guarded", "before")]
    for name, base in (pair for pair in pairs if set(pair) <= set(names)):
        added = [[each[name] - each[base] for each in launch] for launch in launches]
        ratio = statistics.median(each[name] / each[base] for each in rounds)
        figures = [estimate(added, how, rng) for how in (statistics.median, statistics.fmean)]
        background = map(statistics.mean, zip(*(each[name] for each in shares)))
        figures += [f"{share:.2%}" if share else "" for share in background]
        title = name if base == BASE else f"{name} - {base}"
        print(row(title, f"{ratio:.3f}", *figures).rstrip(), flush=True)


def parse():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add, known = parser.add_argument, [name for name in variants(ROOT, None) if name != BASE]
    add("--variants", nargs="+", choices=known, default=known, help="to compare with unguarded")
    add("--workloads", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    add("--seconds", type=float, default=4, help="of turns for each variant and workload")
    add("--launches", type=int, default=1, help="of each job, which share those seconds")
    add("--warm-up", type=float, default=1, help="a factor for the calls before the first turn")
    add("--checkout", type=Path, default=ROOT, help="the ddpguard of the guarded variants")
    add("--before", type=Path, help="another checkout, to compare with the first")
    options = parser.parse_args()
    if options.launches < 1:
        parser.error("--launches must be at least 1")
    return options


def main():
    options, rng = parse(), random.Random(0)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # or suspended jobs would stay behind
    known = variants(options.checkout, options.before)
    chosen = {name: known[name] for name in known if name in (BASE, "before", *options.variants)}
    print("one rank on a GPU" if os.environ.get("BENCH_GPU") else "two ranks on stand-in GPUs")
    launches = [launch(chosen, options, rng) for _ in range(options.launches)]
    for workload in options.workloads:
        show(workload, [each[workload] for each in launches], rng)


if __name__ == "__main__":
    main()
