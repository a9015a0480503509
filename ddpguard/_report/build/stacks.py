"""Merges the stacks of all ranks into one tree, which forks where they differ."""

from __future__ import annotations

from typing import Iterator, NamedTuple, Tuple

from ddpguard._diagnose import wording
from ddpguard._model import view
from ddpguard._model.facts import CallSite, Frame
from ddpguard._model.ranks import name_ranks
from ddpguard._report.build.scene import Scene, Spot, numbers
from ddpguard._report.render.picture import Selection, StackRow

_MOST_LIBRARY_FRAMES, _MOST_THREADS = 4, 4
_Path = Tuple[Frame, ...]  # the outermost call first


class _Stack(NamedTuple):
    frames: _Path
    spots: list[Spot]


def merged(scene: Scene, most: int) -> Selection[StackRow]:
    paths = {spot: found for spot in scene.spots.values() if (found := _paths(spot))}
    classes, rest = scene.group_alike(lambda spot: paths[spot], most, paths)
    stacks = [_Stack(path, alike) for alike in classes for path in paths[alike[0]]]
    return Selection(list(_rows(scene, stacks, 0, 0, [])), rest)


def _path(site: CallSite) -> _Path:
    library = [frame for frame in site.frames if not frame.user][:_MOST_LIBRARY_FRAMES]
    return tuple(reversed([*library, *(frame for frame in site.frames if frame.user)]))


def _paths(spot: Spot) -> tuple[_Path, ...]:
    """Return a stack for each thread. Published stacks count only if newer than the last call."""
    rank = spot.rank
    is_current = not rank.calls or rank.stacks.at > rank.calls[-1].at
    threads = rank.stacks.threads if is_current and rank.status.exit is None else ()
    # On a queued backend the host has gone on from the call that it waits for.
    is_ahead = bool(threads) and spot.wait is not None and spot.wait.call.state == view.QUEUED
    main = _path(threads[0].site if is_ahead else spot.site)
    others = [
        (Frame("", 0, f"thread {thread.name}"), *_path(thread.site))
        for thread in threads[1:_MOST_THREADS]
    ]
    return tuple(filter(None, [main, *others]))


def _rows(
    scene: Scene, stacks: list[_Stack], level: int, depth: int, above: list[int]
) -> Iterator[StackRow]:
    going_on = [stack for stack in stacks if len(stack.frames) > level]
    # A trace from a signal handler has the same frames, without their text.
    branches = wording.grouped(going_on, lambda stack: _place(stack.frames[level]))
    is_fork = len(branches) > 1 or len(going_on) < len(stacks)
    depth += is_fork and level > 0
    for branch in branches.values():
        frame = max((stack.frames[level] for stack in branch), key=lambda f: len(f.text))
        ranks = sorted({number for stack in branch for number in numbers(stack.spots)})
        yield StackRow(
            depth=depth,
            ranks=name_ranks(ranks) if is_fork or ranks != above else "",
            is_culprit=scene.culprits.issuperset(ranks),
            place=f"{scene.path(frame.file)}:{frame.line}" if frame.file else "",
            function=frame.function,
            source=frame.text,
            is_users=frame.user,
        )
        yield from _rows(scene, branch, level + 1, depth, ranks)


def _place(frame: Frame) -> tuple[str, int, str]:
    return frame.file, frame.line, frame.function
