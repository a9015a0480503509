"""The page as Chromium lays it out. CHROMIUM may name a browser that is not on PATH."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest
from support.scenes import all_different, hostile, html_of, mismatched

NAMES = [os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome"]
BROWSER = next(filter(None, map(shutil.which, NAMES)), None)
pytestmark = pytest.mark.skipif(BROWSER is None, reason="needs Chromium: apt-get install chromium")

FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND",
    "--allow-file-access-from-files",
    *(["--no-sandbox"] if os.geteuid() == 0 else []),
]
WIDE, NARROW = 1200, 400
# The page allows no script, so a parent measures it in frames.
PROBE = """<script>
function luminance(colour) {
  const [r, g, b] = colour.match(/[\\d.]+/g).map(c => c / 255)
    .map(c => c <= 0.04045 ? c / 12.92 : ((c + 0.055) / 1.055) ** 2.4);
  return 0.2126 * r + 0.7152 * g + 0.0722 * b;
}
function behind(element) {
  const colour = getComputedStyle(element).backgroundColor;
  return colour == "rgba(0, 0, 0, 0)" ? behind(element.parentElement) : luminance(colour);
}
function contrast(element) {
  const pair = [luminance(getComputedStyle(element).color), behind(element)];
  return (Math.max(...pair) + 0.05) / (Math.min(...pair) + 0.05);
}
function measure(frame) {
  const page = frame.contentDocument, all = query => [...page.querySelectorAll(query)];
  const texts = all("body *:not(details *)").filter(e => e.firstChild?.nodeValue?.trim());
  return {
    title: page.title,
    headline: page.querySelector("h1").innerText,
    fixEndsAt: page.querySelector(".fix").getBoundingClientRect().bottom,
    height: page.documentElement.scrollHeight,
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    partings: all("td.focus").map(cell => cell.getBoundingClientRect().left),
    active: all("script, img, link, iframe, a, [src], [href]").length,
    background: behind(page.body),
    contrast: Math.min(...texts.map(contrast)),
  };
}
onload = () => document.body.innerText = JSON.stringify(Object.fromEntries(
  [...document.querySelectorAll("iframe")].map(frame => [frame.name, measure(frame)])));
</script><body>"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pages")
    large = all_different(4096)
    large[3000].raises()
    frames = []
    for name, ranks in {"small": mismatched(), "large": large, "hostile": hostile()}.items():
        (folder / f"{name}.html").write_text(html_of(ranks), encoding="utf-8")
        frames += [
            f'<iframe name="{name} {width}" src="{name}.html" width={width} height=800></iframe>'
            for width in (WIDE, NARROW)
        ]
    (folder / "probe.html").write_text(PROBE + "".join(frames))
    return folder


@pytest.fixture(scope="module", params=["light", pytest.param("dark", marks=pytest.mark.slow)])
def measured(request, folder):
    scheme = f"--blink-settings=preferredColorScheme={int(request.param == 'light')}"
    profile = f"--user-data-dir={folder / request.param}"
    command = [BROWSER, *FLAGS, scheme, profile, "--dump-dom", (folder / "probe.html").as_uri()]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=150, check=True)
    pages = json.loads(html.unescape(re.search("<body>(.*)</body>", done.stdout, re.S)[1]))
    assert {page["background"] < 0.1 for page in pages.values()} == {request.param == "dark"}
    return pages


def test_all_text_has_the_contrast_that_wcag_asks_for(measured):
    assert min(page["contrast"] for page in measured.values()) >= 4.5


def test_the_fix_is_on_the_first_screen_and_nothing_sticks_out(measured):
    assert [name for name, page in measured.items() if page["fixEndsAt"] > 800] == []
    assert [name for name, page in measured.items() if page["overflow"] > 0] == []


def test_the_lanes_part_at_one_line(measured):
    first, second = measured[f"small {WIDE}"]["partings"]
    assert first == second < WIDE


def test_4096_different_ranks_take_a_few_screens(measured):
    page = measured[f"large {WIDE}"]
    assert page["headline"].startswith("rank 3000 raised") and page["height"] < 6 * 800


def test_users_text_is_shown_and_does_nothing(measured):
    page = measured[f"hostile {WIDE}"]
    assert (page["title"], page["active"]) == ("rank-raised · ddpguard", 0)
    assert "<img src=x>" in page["headline"] and r"\x1b[2J" in page["headline"]
