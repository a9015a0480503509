"""`ddpguard report`: what a run folder shows, without torch."""

from __future__ import annotations

import os
import sys
from typing import Sequence

from ddpguard._model.errors import DDPGuardError
from ddpguard._outputs.text import plain, wants_colour
from ddpguard._report.build import hosts, pictures, run
from ddpguard._report.render import markdown as as_markdown
from ddpguard._report.render import report as present
from ddpguard._report.render.anonymous import Anonymiser


def build(paths: Sequence[str] = ()) -> present.Report:
    return run.load(paths).report


def main(
    paths: Sequence[str], as_json: bool, html: str | None = None, markdown: bool = False
) -> int:
    if html == "":
        raise DDPGuardError("--html needs the name of a file")
    surveyed = run.load(paths)
    if html is not None:
        from ddpguard._report import saving  # only the page needs jinja2

        saving.write_page(surveyed, html)
        print(f"ddpguard: wrote {plain(html)}", file=sys.stderr)
    elif markdown:
        print(for_an_issue(surveyed))
    elif as_json:
        print(present.as_json(surveyed.report))
    else:
        print(present.as_text(surveyed.report, wants_colour(sys.stdout)))
    return 0


def for_an_issue(surveyed: run.Run) -> str:
    report, scene = surveyed.report, pictures.scene_of(surveyed)
    overview = pictures.overview(scene, "", report.findings, report.remarks, as_markdown.MOST_ROWS)
    anonymiser = Anonymiser(hosts.names(surveyed), os.path.expanduser("~"), scene.folder)
    return as_markdown.render(overview, anonymiser)
