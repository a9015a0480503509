"""Plain records as the page, the Markdown and `status` get them."""

import dataclasses
import shutil
import warnings
from pathlib import Path

from ddpguard._model import facts, view
from ddpguard._record import events, folders
from ddpguard._report.build import pictures, run
from ddpguard._report.build.attempts import Attempt
from ddpguard._report.render import html
from support.records import BARRIER, Rank, channel, site, verdicts, world

HOSTILE = "<script>document.title='run'</script><img src=x>\"'&\x1b[2J\u202e\ud800[bold]"


def surveyed(ranks, findings=None, folder="/home/ada/project"):
    """With the findings that a monitor would have given, unless others are named."""
    if findings is None:
        findings = [verdict.finding for verdict in verdicts(ranks)]
    history = [events.Event(events.FINDING, finding=finding) for finding in findings]
    attempt = Attempt(list(ranks), history, folders.AttemptDescription(1, "run", folder=folder))
    return run.Run(run.Report("runs/1", findings), [attempt], attempt)


def page_of(ranks, findings=None):
    return pictures.page(surveyed(ranks, findings))


def html_of(ranks, findings=None):
    return html.render(page_of(ranks, findings)).decode()


def on_host(rank, host):
    rank.identity = dataclasses.replace(rank.identity, host=host)
    return rank


def mismatched(size=4):
    """Rank 1 calls `barrier` under an `if`, after six calls on which all agreed."""
    ranks = world(size)
    for rank in ranks:
        for ago in range(20, 14, -1):
            rank.call(ago=ago, at=site(9))
        if rank.rank == 1:
            rank.waits(
                BARRIER,
                at=site(31, (30, "if rank == 1"), (8, "for x in data"), text="dist.barrier()"),
            )
        else:
            rank.waits(at=site(10, (8, "for x in data")))
    return ranks


def all_different(size, padding=""):
    """Each rank has its own host, file, step, shape and GPU, and waits in a pair of its own."""
    everyone, ranks = channel(range(size)), []
    for number in range(size):
        rank = on_host(Rank(number, size, everyone), f"node-{number}{padding}")
        frame = facts.Frame(f"/code/{number}{padding}.py", number + 1, "f", True, f"f({number})")
        pair = channel([number, (number + 1) % size], str(number + 1))
        rank.step = number + 1
        rank.sees(8).places(number % 8).call(ago=200 + number / size)
        signature = view.Signature("all_reduce", "float32", number, "SUM", None, (number,))
        ranks.append(rank.waits(signature, on=pair, at=facts.CallSite((frame,)), ago=100))
    return ranks


def hostile():
    """Every text that a record takes from the user holds markup and terminal escapes."""
    frame = facts.Frame(HOSTILE, 3, HOSTILE, True, HOSTILE, (facts.Block(2, HOSTILE),))
    place = facts.CallSite((frame,), HOSTILE, HOSTILE, HOSTILE)
    ranks = [on_host(Rank(number, 2, LOCAL_RANK=HOSTILE), HOSTILE) for number in range(2)]
    ranks[0].call(at=place).raises(HOSTILE, HOSTILE)
    ranks[1].call(at=place).waits(at=place).sections = facts.Sections((facts.Section(HOSTILE),))
    return ranks


def stored_run(folder):
    """A finished run of the released format, in which rank 1 called `barrier` alone."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        shutil.unpack_archive(str(Path(__file__).parents[1] / "formats/1.tar.gz"), folder)
    return folder / "run"
