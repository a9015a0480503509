"""Works out which steps of a job can happen, from the steps that each comes after."""

from __future__ import annotations

from typing import Any, Callable, Iterable, Tuple

from ddpguard._model.view import Call, Rank


class Step:
    """Something that happens once all of `after` have, or with `any_will_do`, one of them."""

    __slots__ = ("after", "any_will_do", "call", "rank")

    def __init__(self) -> None:
        self.after: list[Step] = []
        self.any_will_do = False
        self.rank: Rank | None = None
        self.call: Call | None = None


Definition = Tuple[Iterable[Step], bool]  # `after` and `any_will_do`
Define = Callable[..., Definition]


class Graph:
    """Steps that are made when they are first named, and defined later."""

    def __init__(self) -> None:
        self._steps: dict[tuple[object, ...], Step] = {}
        self._undefined: list[tuple[Step, Define, tuple[Any, ...]]] = []

    def _step(self, key: tuple[object, ...], define: Define, *args: Any) -> Step:
        step = self._steps.get(key)
        if step is None:
            step = self._steps[key] = Step()
            self._undefined.append((step, define, args))
        return step

    def _of_call(self, define: Define, rank: Rank, call: Call) -> Step:
        return self._step((define.__name__, rank.rank, call.index), define, rank, call)

    def define_all(self) -> None:
        while self._undefined:  # not by recursion, since a chain may pass thousands of ranks
            step, define, args = self._undefined.pop()
            after, step.any_will_do = define(*args)
            step.after = list(after)

    def impossible(self, held: Iterable[Step] = ()) -> set[Step]:
        """Return the steps that come after a cycle, or after one of `held`, and those as well."""
        missing = {
            step: min(1, len(step.after)) if step.any_will_do else len(step.after)
            for step in self._steps.values()
        }
        missing.update(dict.fromkeys(held, -1))
        followers: dict[Step, list[Step]] = {}
        for step in missing:
            for earlier in step.after:
                followers.setdefault(earlier, []).append(step)
        possible = [step for step, count in missing.items() if not count]
        for step in possible:  # it grows
            for follower in followers.get(step, ()):
                missing[follower] -= 1
                if not missing[follower]:
                    possible.append(follower)
        return set(missing).difference(possible)


def reachable(start: Iterable[Step], is_wanted: Callable[[Step], bool]) -> list[Step]:
    """Return `start`, and the wanted steps that it comes after, the nearest first."""
    found = list(dict.fromkeys(start))
    seen = set(found)
    for step in found:  # it grows
        for earlier in step.after:
            if earlier not in seen and is_wanted(earlier):
                seen.add(earlier)
                found.append(earlier)
    return found
