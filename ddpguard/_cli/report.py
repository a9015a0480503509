"""`ddpguard report`: prints or saves what a run folder shows, without importing torch."""

from __future__ import annotations

import os
import sys
from typing import Sequence

from ddpguard._model.errors import DDPGuardError
from ddpguard._outputs.text import plain, wants_colour
from ddpguard._report.build import hosts, pictures, run
from ddpguard._report.render import markdown as as_markdown
from ddpguard._report.render import report as rendering
from ddpguard._report.render.anonymous import Anonymiser


def build(paths: Sequence[str] = ()) -> rendering.Report:
    return run.load(paths).report


def main(
    paths: Sequence[str], as_json: bool, html: str | None = None, markdown: bool = False
) -> int:
    if html == "":
        raise DDPGuardError("--html needs the name of a file")
    loaded = run.load(paths)
    if html is not None:
        from ddpguard._report import saving  # only the page needs jinja2

        saving.write_page(loaded, html)
        print(f"ddpguard: wrote {plain(html)}", file=sys.stderr)
    elif markdown:
        print(for_an_issue(loaded))
    elif as_json:
        print(rendering.as_json(loaded.report))
    else:
        print(rendering.as_text(loaded.report, wants_colour(sys.stdout)))
    return 0


def for_an_issue(loaded: run.Run) -> str:
    report, scene = loaded.report, pictures.scene_of(loaded)
    overview = pictures.overview(scene, "", report.findings, report.remarks, as_markdown.MOST_ROWS)
    anonymiser = Anonymiser(hosts.names(loaded), os.path.expanduser("~"), scene.folder)
    return as_markdown.render(overview, anonymiser)
