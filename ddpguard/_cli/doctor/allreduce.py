"""Runs a real all-reduce under a deadline, and judges it."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from typing import IO, Any, Mapping

from ddpguard._cli.doctor.checks import FAIL, PASS, WARN, Result
from ddpguard._linux import own_processes

# A rank prints a line of JSON for each stage that it reaches.
SETTING_UP, DONE = "set-up", "done"
_HANG_FIXES = {
    SETTING_UP: "start every rank, and check that MASTER_ADDR and MASTER_PORT can be reached",
    "nccl": "try NCCL_P2P_DISABLE=1 (then turn off ACS/IOMMU), set NCCL_SOCKET_IFNAME, and read "
    "the output of NCCL_DEBUG=INFO",
    "gloo": "set GLOO_SOCKET_IFNAME to an interface that all hosts reach",
}


def _outcome(output: IO[bytes]) -> tuple[dict[str, Any], str]:
    """Return a rank's last progress line, and the other line that best explains a failure."""
    output.seek(0)
    progress, other = {"stage": "start-up"}, ""
    for line in filter(str.strip, output.read().decode(errors="replace").splitlines()):
        if line.startswith('{"stage"'):
            with contextlib.suppress(ValueError):
                progress = json.loads(line)
        elif "Error" in line or not other:
            other = line.strip()[:300]
    return progress, other


def check(
    backend: str, local_ranks: int, launched: Mapping[str, str], seconds: float
) -> list[Result]:
    """Run and judge the all-reduce. It starts one rank under a launcher, and otherwise all."""
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        method = "env://" if launched else f"file://{folder}/store"
        numbers = map(str, range(local_ranks))
        own = [{"RANK": n, "LOCAL_RANK": n, "WORLD_SIZE": str(local_ranks)} for n in numbers]
        places = [dict(launched)] if launched else own
        arguments = backend, method, str(2 * seconds)
        command = own_processes.command(sys.executable, own_processes.EXERCISE, *arguments)
        outputs = [stack.enter_context(tempfile.TemporaryFile()) for _ in places]
        ranks = []
        for place, output in zip(places, outputs):
            environ = {**os.environ, **place, "DDPGUARD_DISABLE": "1"}
            ranks.append(subprocess.Popen(command, env=environ, stdout=output, stderr=output))
            stack.callback(ranks[-1].wait)
            stack.callback(ranks[-1].kill)
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            statuses = [rank.poll() for rank in ranks]
            if None not in statuses or any(statuses):
                break
            time.sleep(0.05)
        outcomes = [(rank.poll(), *_outcome(output)) for rank, output in zip(ranks, outputs)]
    return _judge(backend, int(places[0]["WORLD_SIZE"]), outcomes, seconds)


def _judge(
    backend: str, world: int, outcomes: list[tuple[int | None, dict[str, Any], str]], seconds: float
) -> list[Result]:
    what = f"{backend}, {world} rank{'' if world == 1 else 's'}"
    for status, progress, line in sorted(outcomes, key=lambda outcome: not outcome[0]):
        stage = progress["stage"]
        if stage != DONE:
            problem = (
                f"failed in {stage}: {line}" if status else f"still in {stage} after {seconds:g} s"
            )
            fix = _HANG_FIXES.get(stage, _HANG_FIXES[backend])
            return [Result("all-reduce", FAIL, f"{what}: {problem}", fix)]
        if not progress["is_right"]:
            return [Result("all-reduce", FAIL, f"{what}: the sum is wrong", _HANG_FIXES[backend])]
    progress = outcomes[0][1]
    bus_rate = progress["rate"] * 2 * (world - 1) / world
    speed = f"{bus_rate / 1e9:.2f} GB/s bus bandwidth" if world > 1 else "no link to measure"
    checks = [Result("all-reduce", PASS, f"{what}: correct, {speed}")]
    if len(progress["versions"]) > 1:
        detail = "; ".join(f"{host}: {versions}" for versions, host in progress["versions"].items())
        fix = "use one environment or image on all hosts"
        checks.append(Result("same versions", WARN, detail, fix))
    return checks
