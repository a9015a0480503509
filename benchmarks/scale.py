"""Diagnosis of simulated ranks, and the load of simulated hosts on a real TCPStore."""

import functools
import multiprocessing
import os
import resource
import subprocess
import sys
import time
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.records import ALL_REDUCE, BARRIER, NOW, Rank, channel, communicator, site, verdicts

from ddpguard._model import view
from ddpguard._monitor.cluster import summary
from ddpguard._monitor.cluster.leader import Leader
from ddpguard._monitor.cluster.link import Address, period_for, slot_key
from ddpguard._outputs.text import render

TENSOR, PIPELINE, HOSTS = 8, 8, 2048
SERVER = (
    "import sys, torch.distributed as d; s = d.TCPStore('127.0.0.1', 0, 1, True);"
    "print(s.port, *d.distributed_c10d.torch.__version__.split('.')[:2], flush=True); input()"
)


def simulated(size, fault, only=None):
    """Data, tensor and pipeline groups; 24 recent calls on each rank; rank 5 is at fault."""
    groups, lines, ranks = {}, [site(line) for line in range(4)], []

    def group(members):
        if members not in groups:
            groups[members] = channel(members, str(len(groups) + 1))
        return groups[members]

    replica = TENSOR * PIPELINE
    for number in only or range(size):
        rank, first = Rank(number, size, world=group(range(size))), number // replica * replica
        tensor = group(range(number // TENSOR * TENSOR, number // TENSOR * TENSOR + TENSOR))
        pipeline = group(range(first + number % TENSOR, first + replica, TENSOR))
        data = group(range(number % replica, size, replica))
        for _ in range(7):
            for line, on in enumerate((tensor, pipeline, data)):
                rank.call(on=on, at=lines[line], ago=200)
        if number == 5 and fault != "stall":
            rank.waits(
                BARRIER, on=tensor if fault == "mismatch" else rank.world, at=lines[3], ago=100
            )
        elif number != 5:
            for line, on in enumerate((tensor, pipeline, data)):
                is_held = on is data or (on is pipeline and number < replica) or number < TENSOR
                rank.call(
                    state=view.BLOCKED if is_held else view.DONE, on=on, at=lines[line], ago=100
                )
                if is_held:
                    break
        ranks.append(rank)
    return ranks


def simulated_on_gpus(size, fault):
    """The same groups on NCCL, and hosts that are 12 calls ahead; rank 5 is at fault."""
    world, replica = communicator(range(size)), TENSOR * PIPELINE
    group = functools.lru_cache(None)(lambda members: communicator(members, str(members)))
    broadcast, line, ranks = view.Signature("broadcast", "float32", 1 << 20, root=0), site(1), []
    for number in range(size):
        rank, first = Rank(number, size, world), number // replica * replica
        tensor = group(range(number // TENSOR * TENSOR, number // TENSOR * TENSOR + TENSOR))
        pipeline = group(range(first + number % TENSOR, first + replica, TENSOR))
        data = group(range(number % replica, size, replica))
        step = [(broadcast, world), *((ALL_REDUCE, on) for on in (tensor, pipeline, data))]
        for call in step * 3:
            rank.launches(*call, state=view.DONE, at=line, ago=200)
        queued = step * 3
        if number == 5 and fault == "NCCL deadlock":
            queued[:2] = queued[1::-1]
        has_begun = number != 5 or fault != "NCCL stuck GPU"
        for place, call in enumerate([] if number == 5 and fault == "NCCL stall" else queued):
            rank.launches(*call, has_begun=has_begun and not place, at=line)
        ranks.append(rank if number == 5 else rank.synchronizes())
    return ranks


def diagnose(size, fault):
    ranks = (simulated_on_gpus if fault.startswith("NCCL") else simulated)(size, fault)
    began = time.process_time()
    finding = verdicts(ranks)[0].finding
    seconds = time.process_time() - began
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    lines = render(finding).splitlines()
    print(
        f"{size:>6} ranks, {fault:<14} {finding.code:<19} {seconds:.2f} s, "
        f"{peak:.0f} MB with the records, {len(lines)} lines, blames {finding.culprit_ranks[:8]}",
        flush=True,
    )


def store_load():
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with subprocess.Popen(
        [sys.executable, "-c", SERVER],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env={**os.environ, "RES_OPTIONS": "attempts:0"},
    ) as server:
        port, *release = map(int, server.stdout.readline().split())
        address = Address("127.0.0.1", port, tuple(release))
        leader = Leader(address, 8 * HOSTS)
        ranks = simulated(8 * HOSTS, "stall", range(64, 72))
        for rank in ranks:
            del rank.calls[:-6]  # the latest and one round position on each group
        packed = summary.pack(ranks, False)
        leader.lead.own = summary.Summary(1, NOW, packed)
        hosts = [address.connect() for _ in range(HOSTS)]
        hosts[0].add(slot_key(leader.job, "slots"), HOSTS)
        leader.start()
        period, began = period_for(HOSTS), time.monotonic()
        processes = psutil.Process(server.pid), psutil.Process()
        before = [sum(process.cpu_times()[:2]) for process in processes]
        for turn in range(5):
            value = summary.encode_value(summary.Summary(turn + 1, NOW, packed))
            for slot, host in enumerate(hosts, 1):
                time.sleep(max(0, began + (turn + slot / HOSTS) * period - time.monotonic()))
                host.set(slot_key(leader.job, slot), value)
                host.get([address.lead_key])
        seconds = time.monotonic() - began
        store, ours = (
            (sum(p.cpu_times()[:2]) - cpu) / seconds for p, cpu in zip(processes, before)
        )
        requests = sum(host.requests for host in hosts) + leader.lead.beat * (HOSTS + 2)
        print(
            f"{HOSTS} hosts, one {len(value)}-byte summary each {period:g} s: "
            f"{requests / seconds:.0f} "
            f"requests/s, the store {store:.1%} of a core; the leader and the simulation {ours:.0%}"
        )
        server.kill()


if __name__ == "__main__":
    on_gpus = [f"NCCL {fault}" for fault in ("deadlock", "stall", "stuck GPU", "cut link")]
    for fault in ("mismatch", "deadlock", "stall", *on_gpus):
        for size in (1024, 4096, 16384):
            process = multiprocessing.Process(target=diagnose, args=(size, fault))
            process.start()
            process.join()
    store_load()
