"""Fetches the calls around each place where a rank first made its calls in a new order."""

from __future__ import annotations

from ddpguard._model import view
from ddpguard._model.training import NewCallOrder
from ddpguard._monitor.rank_process import RankProcess

_BEFORE, _AFTER = 2, 16
_KEPT_FOR = 12.0  # long enough for every host's summary to hold them at one time
_MOST_KNOWN = 1 << 14


class NewCallOrders:
    """Keeps those calls for a while, since they may be far behind the latest that a poll reads."""

    def __init__(self) -> None:
        self._known: set[NewCallOrder] = set()
        self._fresh: dict[NewCallOrder, float] = {}
        self._calls: dict[RankProcess, dict[tuple[str, int], view.Call]] = {}

    def notice(self, ranks: list[view.Rank], now: float) -> None:
        for marker in {mark for rank in ranks for mark in rank.training.landmarks} - self._known:
            if len(self._known) < _MOST_KNOWN:
                self._known.add(marker)
                self._fresh[marker] = now
        self._fresh = {mark: at for mark, at in self._fresh.items() if now - at < _KEPT_FOR}

    def calls(self, rank_process: RankProcess, rank: view.Rank) -> list[view.Call]:
        wanted = {
            (mark.channel, position)
            for mark in self._fresh
            for position in range(max(1, mark.position - _BEFORE), mark.position + _AFTER)
            if position <= rank.positions.get(mark.channel, 0)
        }
        kept = {at: call for at, call in self._calls.get(rank_process, {}).items() if at in wanted}
        missing = wanted - set(kept) - {(call.channel.key, call.position) for call in rank.calls}
        if missing:
            for call in rank_process.reader.calls_where(0, lambda *place: place in missing):
                # The unfinished ones are among the rank's own calls, in their present state.
                call.state = view.DONE
                kept[call.channel.key, call.position] = call
        self._calls[rank_process] = kept
        return [call for call in kept.values() if call.index <= rank.total_calls]
