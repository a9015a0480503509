import pickle

from ddpguard import Finding, FindingError, Location
from ddpguard._model.errors import in_place_of
from ddpguard._outputs import text
from ddpguard._record import frames

FINDING = Finding(
    "deadlock",
    "error",
    "proven",
    "stuck",
    [0],
    [Location([0, 1], "/job/a.py", 3, "f()", "recv")],
    ["why"],
    "fix",
)


def test_the_layout():
    assert text.render(FINDING, "/job/runs/1", folder="/job").splitlines() == [
        "error[deadlock]: stuck",
        "  ranks 0-1  a.py:3  f()  recv",
        "  note: why",
        "  help: fix",
        "  report: runs/1",
    ]


def test_users_text_stays_text():
    hostile = Finding("rank-raised", "error", "proven", "a\x1b[2Jb\nerror[x]: \udcff\u202e", [0])
    assert text.render(hostile) == r"error[rank-raised]: a\x1b[2Jb\nerror[x]: \udcff\u202e"


def test_the_typed_error_is_still_torchs_and_crosses_processes():
    error = in_place_of(ValueError("no RANK"), FINDING)
    assert isinstance(error, ValueError) and isinstance(error, FindingError)
    assert str(error).startswith("no RANK\n") and error.args == ("no RANK",)
    suspected = Finding("rank-died", "warning", "proven", "out of memory", [1])
    assert str(in_place_of(ValueError("no RANK"), suspected)) == "no RANK"
    assert pickle.loads(pickle.dumps(error)).finding == FINDING


def test_a_site_skips_libraries_and_knows_its_blocks(tmp_path):
    script = tmp_path / "train.py"
    script.write_text("for x in y:\n    if rank == 0:\n        a()\n    else:\n        b()\n")
    site = frames.to_site(
        [
            ("/e/site-packages/torch/distributed/distributed_c10d.py", 1, "barrier"),
            (str(script), 5, "main"),
        ]
    )
    assert (site.api, [frame.user for frame in site.frames]) == ("barrier", [False, True])
    assert [block.text for block in site.frames[1].blocks] == ["else of if rank == 0", "for x in y"]
