"""Builds plain records, so that the rules can be tested without processes."""

import dataclasses

from ddpguard._diagnose import engine
from ddpguard._model import facts, view
from ddpguard._model.ranks import format_ranges
from ddpguard._model.settings import Settings

NOW = 100_000.0
GIB = 1 << 30
ALL_REDUCE = view.Signature("all_reduce", "float32", 4, "SUM", None, (4,))
BARRIER = view.Signature("barrier")
GRADIENTS = view.Signature(view.DDP_GRADIENTS, elements=10)


def site(line, *blocks, text="work()"):
    around = tuple(facts.Block(number, header) for number, header in blocks)
    return facts.CallSite((facts.Frame("train.py", line, "main", True, text, around),))


def channel(members, name="0", backend="gloo", timeout=1800.0):
    ranks = format_ranges(list(members))
    return facts.Channel(
        f"{name}|{ranks}|{backend}", name, ranks, backend, backend != "gloo", timeout
    )


def communicator(members, name="0", eager=True, number=1):
    """The channel of an NCCL group's collectives, on the `number`-th GPU that a rank uses."""
    group = channel(members, name, "nccl", 600.0)
    key = facts.communicator_key(group.key, number)
    return dataclasses.replace(group, key=key, communicator=key, eager=eager)


def splits(members, parent="0"):
    group = channel(members, f"split of {parent}", "nccl", None)
    return dataclasses.replace(group, eager=True)


def messages(group, source, target, tag=0, is_batched=False):
    if group.communicator and not group.eager and not is_batched:
        pair = facts.pair_key(group.key, source, target)
        group = dataclasses.replace(group, key=pair, communicator=pair)
    key = facts.message_key(group.key, source, target, tag)
    return dataclasses.replace(group, key=key, source=source, target=target, tag=tag)


class Rank(view.Rank):
    def __init__(self, number, size, world=None, **environ):
        identity = facts.Identity(
            number, size, "node", facts.Process(100 + number, 1), {"torch": "2.13.0"}, environ
        )
        super().__init__(identity, facts.Status(facts.READY), now=NOW, heartbeat=NOW)
        self.world, self._digests = world or channel(range(size)), {}

    def call(self, signature=ALL_REDUCE, state=view.DONE, on=None, ago=5.0, at=None, **fields):
        on = on or self.world
        position = self.positions[on.key] = self.positions.get(on.key, 0) + 1
        digest = self._digests.get(on.key, 0)
        self._digests[on.key] = view.extend_digest(digest, view.fingerprint(signature))
        self.total_calls += 1
        fields = {"awaited_after": self.total_calls, "step": self.step, **fields}
        self.calls.append(
            view.Call(
                on,
                position,
                signature,
                state,
                self.total_calls,
                digest,
                at or site(10),
                NOW - ago,
                **fields,
            )
        )
        return self

    def waits(self, signature=ALL_REDUCE, **fields):
        return self.call(signature, view.BLOCKED, **fields)

    def queues(self, signature=ALL_REDUCE, **fields):
        return self.call(signature, view.QUEUED, **fields)

    def sends(self, target, state=view.BLOCKED, elements=4, group=None, tag=0, **fields):
        on = messages(group or self.world, self.rank, target, tag)
        return self.call(view.Signature("send", "float32", elements), state, on, **fields)

    def receives(self, source, state=view.BLOCKED, elements=4, group=None, tag=0, **fields):
        on = messages(group or self.world, source, self.rank, tag)
        return self.call(view.Signature("recv", "float32", elements), state, on, **fields)

    def launches(self, signature=ALL_REDUCE, on=None, state=view.QUEUED, ago=100.0, **fields):
        """A call on a GPU that has got to it. `fields` may also be those of `view.OnGpu`."""
        on_gpu = {name: fields.pop(name) for name in view.OnGpu._fields if name in fields}
        usual = {"device": 0, "stream": 1, "has_begun": True, "holds_stream": state != view.OPEN}
        gpu = view.OnGpu(**{**usual, **on_gpu})
        stream = fields.pop("awaited_in", gpu.stream)
        return self.call(signature, state, on, ago, gpu=gpu, stream=stream, **fields)

    def launches_send(self, target, elements=4, group=None, **fields):
        on = messages(group or self.world, self.rank, target, is_batched="batch" in fields)
        return self.launches(view.Signature("send", "float32", elements), on, **fields)

    def launches_recv(self, source, elements=4, group=None, **fields):
        on = messages(group or self.world, source, self.rank, is_batched="batch" in fields)
        return self.launches(view.Signature("recv", "float32", elements), on, **fields)

    def synchronizes(self, stream=0, seconds=100.0, after=0):
        wait = facts.GpuWait("synchronize", 0, stream, self.total_calls, after, seconds)
        self.stacks = facts.Stacks(NOW, (facts.Thread("MainThread", site(30)),), gpu_wait=wait)
        return self

    def fails(self, signature=ALL_REDUCE, ago=5.0, **fields):
        """A call that was made `ago`, and failed a second later."""
        self.status.failure = facts.Raised(
            "RuntimeError", "Timed out", site(10), NOW - ago + 1, True
        )
        return self.call(signature, view.FAILED, ago=ago, **fields)

    def exits(self, status=0, ago=4.0, at=None):
        self.status.exit = facts.Exit(NOW - ago, status, at)
        self.process, self.death = view.GONE, view.Death(NOW - ago, status=status)
        return self

    def raises(self, kind="ValueError", message="bad", ago=4.0, from_backend=False):
        self.status.uncaught = facts.Raised(kind, message, site(20), NOW - ago, from_backend)
        return self.exits(1, ago)

    def dies(self, signal, ago=4.0, **fields):
        self.process, self.death = view.GONE, view.Death(NOW - ago, signal, **fields)
        self.terminated_at = NOW - ago if signal == "SIGTERM" else None
        return self

    def sets_up(self, ago=5.0, backend="gloo", phase=facts.SETUP, host="10.0.0.1", **fields):
        place = {
            "rank": str(self.rank),
            "world_size": str(self.identity.world_size),
            "host": host,
            "port": "29500",
        }
        fields = {"values": place, "timeout": 1800.0, **fields}
        self.status.phase = phase
        self.status.rendezvous = facts.Rendezvous(NOW - ago, site(5), backend, **fields)
        return self

    def sees(self, count, visible=None, used=0):
        gpus = tuple(facts.Gpu(n, f"GPU-{n}abcdef", "H100", 80 * GIB, used) for n in range(count))
        self.status.devices.gpus, self.status.devices.visible = gpus, visible
        self.status.devices.unused_so_far = True
        return self

    def places(self, ordinal, **fields):
        self.status.devices.placements.append(
            facts.Placement(ordinal, ".cuda()", site(7), **fields)
        )
        return self


def world(size):
    return [Rank(number, size) for number in range(size)]


def gpu_world(size, eager=True):
    """Ranks on NCCL that have made one call together."""
    group = communicator(range(size), eager=eager)
    return [Rank(n, size, group).launches(state=view.DONE, ago=200.0) for n in range(size)]


def verdicts(ranks, job=None, **settings):
    return engine.diagnose(view.Job(list(ranks), Settings(**settings), **(job or {})))


def found(ranks, job=None, **settings):
    """(severity, code, culprits) of each ripe verdict."""
    is_final = [verdict.finding for verdict in verdicts(ranks, job, **settings) if verdict.is_final]
    return [(finding.severity, finding.code, finding.culprit_ranks) for finding in is_final]


def told(ranks, job=None, **settings):
    finding = verdicts(ranks, job, **settings)[0].finding
    return " ".join([finding.summary, *finding.evidence, finding.fix])
