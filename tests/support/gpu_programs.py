"""Makes random programs for `gpu_simulator`: one list of instructions for each rank."""

from dataclasses import dataclass, field
from typing import NamedTuple

from ddpguard._model import view

SMALL, LARGE = 4, 1 << 20  # elements
STREAMS = (1, 257, 513)  # the default one first
FOREVER = float("inf")


class Group(NamedTuple):
    name: str
    members: tuple
    backend: str = "nccl"


class Issue(NamedTuple):
    group: Group
    parts: tuple  # of (signature, peer); a collective has no peer
    stream: int
    work: int = 0  # names an asynchronous call
    is_batch: bool = False


class Await(NamedTuple):
    work: int
    stream: int


class Join(NamedTuple):
    """An event puts one stream behind another."""

    ahead: int
    stream: int
    is_seen: bool


class Synchronize(NamedTuple):
    stream: int  # 0: the whole device
    is_seen: bool = True


class Compute(NamedTuple):
    stream: int
    seconds: float


class Sleep(NamedTuple):
    seconds: float


class Split(NamedTuple):
    parent: Group


@dataclass
class Program:
    size: int
    is_eager: bool  # it passes `device_id`
    hides: bool  # it may have waits that the guard does not see
    relays: bool  # small rooted calls pass from rank to rank, and not straight from or to the root
    connects: bool  # a communicator's first collective holds the host until all have made it
    slowness: float  # seconds to build a communicator, to connect, or to move a large tensor
    ranks: list = field(default_factory=list)

    @property
    def world(self):
        return Group("0", tuple(range(self.size)))


def _collective(rng, group):
    op = rng.choice(["all_reduce"] * 3 + ["broadcast", "reduce", "barrier"])
    if op == "barrier" or group.backend == "gloo":
        return view.Signature("barrier")
    root = None if op == "all_reduce" else rng.randrange(len(group.members))
    return view.Signature(op, "float32", rng.choice([SMALL, LARGE]), root=root)


def _exchange(rng, group, count):
    """Return each rank's side of some messages."""
    parts = {}
    for _ in range(count):
        (source, target), elements = rng.sample(group.members, 2), rng.choice([SMALL, LARGE])
        parts.setdefault(source, []).append((view.Signature("send", "float32", elements), target))
        parts.setdefault(target, []).append((view.Signature("recv", "float32", elements), source))
    return parts


def _own_work(rng, program, streams):
    stream, is_seen = rng.choice(streams), not program.hides or rng.random() < 0.4
    seconds = rng.choice([0.3, 1.1, 1.1, 90.0])
    return rng.choice(
        [
            Join(rng.choice(streams), stream, is_seen),
            Join(rng.choice(streams), stream, is_seen),
            Synchronize(rng.choice([0, stream]), is_seen),
            Compute(stream, seconds),
            Sleep(seconds),
        ]
    )


def _append(rng, code, issue, streams):
    """Add a call, which is awaited at once, later or never."""
    signature, peer = issue.parts[0]
    if signature.op == "barrier" or (peer is None and rng.random() < 0.5):
        code.append(issue._replace(work=0))
        return []
    code.append(issue)
    when = rng.random()
    if when < 0.4:
        code.append(Await(issue.work, issue.stream))
    return [Await(issue.work, rng.choice(streams))] if 0.4 <= when < 0.85 else []


def ordered(rng):
    """Return a program whose ranks follow one global order, so that it can always finish."""
    size, choices = rng.randint(2, 4), [rng.random() < share for share in (0.5, 0.3, 0.3, 0.2)]
    program = Program(size, *choices, slowness=rng.choice([0.0, 0.0, 1.5]))
    program.ranks, awaits = [[] for _ in range(size)], [[] for _ in range(size)]
    streams, groups = STREAMS[: rng.randint(1, 3)], [program.world]
    for name in "123"[: rng.randint(0, 3)]:
        members = tuple(sorted(rng.sample(range(size), rng.randint(2, size))))
        groups.append(Group(name, members, "gloo" if rng.random() < 0.2 else "nccl"))
    used = set()

    def everywhere(group, signature, work):
        used.add(group)
        return {n: Issue(group, ((signature, None),), 0, work) for n in group.members}

    steps = [everywhere(g, view.Signature("barrier"), 0) for g in groups if rng.random() < 0.6]
    for work in range(1, rng.randint(3, 10)):
        group, kind = rng.choice(groups), rng.random()
        if kind < 0.05 and program.is_eager:
            steps.append(dict.fromkeys(range(size), Split(program.world)))
        elif kind < 0.45 and group.backend == "nccl":
            is_batch = kind < 0.2
            parts = _exchange(rng, group, rng.randint(1, 3) if is_batch else 1)
            if is_batch and group not in used and len(parts) < len(group.members):
                steps.append(everywhere(group, view.Signature("barrier"), 0))
            steps.append({n: Issue(group, tuple(p), 0, work, is_batch) for n, p in parts.items()})
        else:
            steps.append(everywhere(group, _collective(rng, group), work))
    for step in steps:
        for number, instruction in step.items():
            code = program.ranks[number]
            while rng.random() < 0.25:
                code.append(_own_work(rng, program, streams))
            if isinstance(instruction, Split):
                code.append(instruction)
                continue
            due = awaits[number]
            due += _append(rng, code, instruction._replace(stream=rng.choice(streams)), streams)
            while due and rng.random() < 0.4:
                code.append(due.pop(rng.randrange(len(due))))
    for code, due in zip(program.ranks, awaits):
        code += due
    return program


def disturbed(rng):
    """Return a program with some calls moved or left out. It may still be able to finish."""
    program = ordered(rng)
    for _ in range(rng.randint(1, 2)):
        code = rng.choice(program.ranks)
        calls = [at for at, each in enumerate(code) if isinstance(each, (Issue, Split))]
        if calls:
            moved = code.pop(rng.choice(calls))
            awaits = [
                e for e in code if isinstance(e, Await) and e.work == getattr(moved, "work", 0)
            ]
            code[:] = [each for each in code if not any(each is other for other in awaits)]
            at = rng.randint(0, len(code))
            code[at:at] = [moved, *awaits] if rng.random() < 0.9 else []
    return program


def ending_together(program):
    """Make every rank wait for all others before it ends."""
    last = Issue(program.world, ((view.Signature("barrier"), None),), STREAMS[0])
    for code in program.ranks:
        code += [Synchronize(0), last]
    return program
