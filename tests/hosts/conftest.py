"""Hosts that are real network namespaces, each with its own name and folder."""

import json
import shutil
import subprocess
import sys
import uuid

import pytest
from support.jobs import DDPGUARD, SUPPORT, Jobs

from ddpguard._cli import report


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True, timeout=30)


class Hosts:
    def __init__(self, folder, names):
        self.folder, self._names = folder, names
        self._switch, self._jobs = f"{names[0]}s", []

    def wire(self):
        ip("netns", "add", self._switch)
        ip("-n", self._switch, "link", "add", "switch", "type", "bridge")
        ip("-n", self._switch, "link", "set", "switch", "up")
        for number, name in enumerate(self._names):
            ip("netns", "add", name)
            ip(
                "-n",
                name,
                "link",
                "add",
                "eth0",
                "type",
                "veth",
                "peer",
                f"port{number}",
                "netns",
                self._switch,
            )
            ip("-n", name, "addr", "add", f"10.77.0.{number + 1}/24", "dev", "eth0")
            ip("-n", name, "link", "set", "eth0", "up")
            ip("-n", name, "link", "set", "lo", "up")
            ip("-n", self._switch, "link", "set", f"port{number}", "master", "switch", "up")

    def cut(self, number):
        """Packets vanish, as behind a failed switch."""
        ip("-n", self._switch, "link", "set", f"port{number}", "nomaster")

    def heal(self, number):
        ip("-n", self._switch, "link", "set", f"port{number}", "master", "switch")

    def _launch(self, number, program, command, env, shared):
        folder = self.folder / ("shared" if shared else f"node{number}")
        folder.mkdir(exist_ok=True)
        jobs = Jobs(folder)
        self._jobs.append(jobs)
        script = folder / "train.py"
        if program and not script.exists():
            jobs.write(program)
        if program:
            command = [*command, script]
        enter = ["ip", "netns", "exec", self._names[number], "unshare", "--uts", "sh", "-c"]
        enter += [f'echo node{number} >/proc/sys/kernel/hostname && exec "$@"', "sh"]
        place = {"MASTER_ADDR": "10.77.0.1", "MASTER_PORT": 29500, "GLOO_SOCKET_IFNAME": "eth0"}
        return jobs.command([*enter, *command], {**place, **env}, script)

    def start(
        self, program, layout=(2, 1), how="run", flags=(), env=None, shared=False, restarts=0
    ):
        """`how` is run, api, torchrun, or srun for one `ddpguard run` on each rank."""
        started, first = [], 0
        guard = [] if how == "api" else [*DDPGUARD, "run", *flags, "--"]
        for number, count in enumerate(layout):
            ranks = [{"RANK": first + n, "WORLD_SIZE": sum(layout)} for n in range(count)]
            first += count
            if how == "srun":
                commands = [([sys.executable], rank) for rank in ranks]
            elif how == "torchrun":
                options = f"--nnodes={len(layout)} --nproc_per_node={count} --node_rank={number}"
                options += f" --max_restarts={restarts}"
                options += " --master_addr=10.77.0.1 --master_port=29500"
                commands = [([sys.executable, "-m", "torch.distributed.run", *options.split()], {})]
            else:
                commands = [([sys.executable, SUPPORT / "launcher.py", json.dumps(ranks)], {})]
            for command, place in commands:
                variables = {"TEST_MODE": how, **place, **(env or {})}
                started.append(self._launch(number, program, [*guard, *command], variables, shared))
        return started

    def doctor(self, number, count):
        place = {
            "RANK": number,
            "WORLD_SIZE": count,
            "CUDA_VISIBLE_DEVICES": "",
            "NCCL_SOCKET_IFNAME": "eth0",
        }
        return self._launch(number, None, [*DDPGUARD, "doctor"], place, False)

    def run(self, *arguments, **options):
        return [job.wait() for job in self.start(*arguments, **options)]

    def signal(self, name):
        for jobs in self._jobs:
            (jobs.folder / name).touch()

    def merged_report(self):
        return report.build([str(folder) for folder in sorted(self.folder.glob("*/ddpguard-runs"))])

    def close(self):
        for jobs in self._jobs:
            jobs.close()
        for name in [*self._names, self._switch]:
            subprocess.run(["ip", "netns", "del", name], capture_output=True, timeout=30)


@pytest.fixture
def hosts(tmp_path):
    if (
        not shutil.which("ip")
        or subprocess.run(["unshare", "--net", "--uts", "true"], capture_output=True).returncode
    ):
        pytest.skip("needs iproute2, and the right to make network namespaces")
    tag = uuid.uuid4().hex[:8]
    made = Hosts(tmp_path, [f"ddpguard-{tag}-{number}" for number in range(3)])
    try:
        made.wire()
        yield made
    finally:
        made.close()
