"""Keeps what is known of one other host, with its times moved to this host's clock."""

from __future__ import annotations

from ddpguard._model import clocks, facts, view
from ddpguard._monitor.cluster import summary
from ddpguard._monitor.cluster.summary import Summary


class Peer:
    def __init__(self) -> None:
        self.summary: Summary | None = None
        self.ranks: list[view.Rank] = []
        self.heard_at = 0.0
        self.written_at = 0.0  # of its latest summary, on this host's clock
        self._offset = float("inf")

    def hear(self, news: Summary | None, now: float) -> bool:
        """Take in a summary, and return whether it was well-formed and newer than the last."""
        if news is None or (self.summary is not None and news.version <= self.summary.version):
            return False
        ranks = summary.unpack(news.packed, self.ranks)
        if ranks is None or not abs(news.sent) < 1e12:
            return False
        # The quickest delivery so far is the best estimate of the difference between the clocks.
        # The creep lets the estimate follow a clock that drifts.
        self._offset = min(self._offset + 0.001, now - news.sent)
        for rank in ranks:
            clocks.move(rank, self._offset)
        news.packed = summary.Packed()
        self.summary, self.ranks, self.heard_at = news, ranks, now
        self.written_at = news.sent + self._offset
        return True

    def add_to(self, job: view.Job, silence: float, timeout: float, problem: str = "") -> None:
        """Add the host's ranks to `job`; as unreachable, if `silence` is over `timeout` seconds."""
        if self.summary is None:
            return
        job.interrupted |= self.summary.interrupted
        ended = [rank for rank in self.ranks if has_final_state(rank)]
        for rank in ended:
            rank.now, ending = max(rank.now, self.written_at + silence), rank.status.exit
            if ending and rank.death is None and silence > timeout:  # the store went with it
                rank.process = view.GONE
                rank.death = view.Death(ending.at, status=ending.status or 0)
        running = [rank for rank in self.ranks if not has_final_state(rank)]
        if running and silence > timeout:
            job.ranks += ended
            job.silent.append(view.Silence(running, silence, problem))
            return
        job.ranks += self.ranks
        starting = self.summary.starting
        job.starting.update((int(n), site) for n, site in starting.items() if n.isdigit())
        if running:
            job.heard_at = min(job.heard_at, self.written_at)


def has_final_state(rank: view.Rank) -> bool:
    """Return whether the rank has no more to report, so that its host's silence means nothing."""
    status = rank.status
    has_left = status.leaving or status.exit or status.phase == facts.CLOSED
    return bool(rank.process == view.GONE or has_left or status.off)
