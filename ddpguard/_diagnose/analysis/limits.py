"""Decides when a wait is worth a warning, and when it is an error."""

from __future__ import annotations

from typing import Iterable

from ddpguard._diagnose.verdict import Verdict, as_warning
from ddpguard._diagnose.wording import duration
from ddpguard._model.finding import ERROR, Finding
from ddpguard._model.view import Job, Rank

_SHARE_OF_GROUP_TIMEOUT = 0.8  # so that the warning is out before torch gives up


class Limits:
    """The limits on a wait of `seconds` among `ranks`, whose open sections replace the settings."""

    def __init__(
        self, job: Job, ranks: Iterable[Rank], seconds: float, group_timeout: float | None
    ) -> None:
        settings = job.settings
        warn_after, timeouts, self.sections = [], [], []
        for rank in ranks:
            opened = rank.sections.open
            self.sections += [section.name for section in opened[-1:]]
            warn_after += [s.warn_after for s in opened if s.warn_after][-1:]
            timeouts += [section.timeout for section in opened if section.timeout][-1:]
            if rank.sections.limit_ended_at is not None:  # time in a section had its own limit
                seconds = min(seconds, max(0.0, rank.now - rank.sections.limit_ended_at))
        self.seconds = seconds
        self.timeout = max(timeouts, default=settings.timeout)
        self.warn_after = max(warn_after, default=settings.warn_after)
        if timeouts and not warn_after:  # the user expects this part to be slow
            self.warn_after = max(self.warn_after, max(timeouts) * _SHARE_OF_GROUP_TIMEOUT)
        self.group_timeout = group_timeout
        if group_timeout:
            self.warn_after = min(self.warn_after, group_timeout * _SHARE_OF_GROUP_TIMEOUT)

    @property
    def is_over(self) -> bool:
        return self.timeout is not None and self.seconds >= self.timeout

    @property
    def is_due(self) -> bool:
        return self.is_over or self.seconds >= self.warn_after

    def judge(self, finding: Finding) -> Verdict:
        if self.sections:
            finding.evidence.append(f"this is in the section {self.sections[0]!r}")
        if self.is_over and self.timeout is not None:
            finding.severity = ERROR
            finding.evidence.append(f"the timeout of {duration(self.timeout)} is up")
            return Verdict(finding)
        if self.timeout is not None and self.timeout < (self.group_timeout or float("inf")):
            finding.evidence.append(
                f"the job goes on; ddpguard stops it at {duration(self.timeout)}"
            )
        elif self.group_timeout:
            finding.evidence.append(
                f"the job goes on; torch gives up at {duration(self.group_timeout)}"
            )
        return as_warning(finding, is_transient=True)
