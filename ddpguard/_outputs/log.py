"""Prints the guard's events through a structlog logger of its own; nothing global is configured."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import sys
from typing import Any, MutableMapping

from ddpguard._model.finding import ERROR, Finding
from ddpguard._outputs import text
from ddpguard._record import events, folders

_UNWRITABLE = (OSError, ValueError)


class Log:
    def __init__(self, log_format: str, folder: str = "") -> None:
        self.format, self._folder = log_format, folder
        self._logger: Any = None

    def _bound(self) -> Any:
        if sys.stderr is None:
            raise OSError("standard error is closed")
        if self._logger is None:
            import structlog  # it takes a tenth of a second, which a healthy job is spared

            as_json = [
                structlog.processors.add_log_level,
                structlog.processors.TimeStamper(fmt="iso"),
                _spread_finding,
                structlog.processors.JSONRenderer(),
            ]
            processors: Any = as_json if self.format == "json" else [self._readable]
            self._logger = structlog.wrap_logger(
                structlog.PrintLogger(sys.stderr), processors, structlog.BoundLogger, dict
            )
        return self._logger

    def _readable(self, _: object, __: str, entry: MutableMapping[str, Any]) -> str:
        if "finding" in entry:
            colour = text.wants_colour(sys.stderr)
            report = entry.get("page", entry["report"])
            # A progress bar may have left the cursor in the middle of a line.
            return "\n" + text.render(entry["finding"], report, colour, self._folder)
        return f"ddpguard: {text.plain(entry['message'])}"

    def finding(self, finding: Finding, report: str) -> None:
        """Print a finding with its run folder, `report`. An error names its page instead."""
        is_error = finding.severity == ERROR
        page = {"page": folders.page_of(report)} if is_error and report else {}
        with contextlib.suppress(*_UNWRITABLE):  # the terminal or pipe may be gone
            log = self._bound().error if is_error else self._bound().warning
            log(events.FINDING, finding=finding, report=report, **page)

    def page(self, path: str) -> None:
        """Print the path of the page, for a run that failed with no verdict to name it."""
        with contextlib.suppress(*_UNWRITABLE):
            short = text.short_path(path, self._folder or os.getcwd())
            self._bound().info("page", message=f"report: {short}", page=path)

    def message(self, kind: str, message: str) -> None:
        with contextlib.suppress(*_UNWRITABLE):
            self._bound().info(kind, message=message)

    def event(self, event: events.Event, report: str) -> None:
        if event.kind == events.FINDING and event.finding is not None:
            self.finding(event.finding, report)
        elif event.message:
            self.message(event.kind, event.message)


def _spread_finding(
    _: object, __: str, entry: MutableMapping[str, Any]
) -> MutableMapping[str, Any]:
    if "finding" in entry:
        entry.update(dataclasses.asdict(entry.pop("finding")))
    return entry
