import subprocess
import sys

import pytest

from ddpguard._cli.main import main

pytest.importorskip("libcst")

FLAG = b"import argparse\np = argparse.ArgumentParser()\np.add_argument('--local_rank', type=int, default=-1)\n"
SOURCES = {
    "empty": b"",
    "comment only": b"# nothing",
    "no final line end": FLAG.rstrip(),
    "header": b'#!/usr/bin/env python\n# -*- coding: latin-1 -*-\n"""caf\xe9"""\nfrom __future__ import annotations\nx = 1\n',
    "crlf and bom": b"\xef\xbb\xbf" + FLAG.replace(b"\n", b"\r\n"),
    "mixed line ends": b'"""doc"""\r\nimport torch\nx = 1\r\n',
    "decorator first": b"@staticmethod\ndef f(): pass\n",
    "the mark in a string": b's = """\nx  # added by ddpguard patch\n"""\n',
    "tabs": b"import argparse\ndef f(p):\n\tp.add_argument(\n\t\t'--local-rank', type=int  # why\n\t)\n",
}


@pytest.fixture
def script(tmp_path):
    return tmp_path / "train.py"


def patch(script, *options):
    return main(["patch", str(script), *options])


@pytest.mark.parametrize("name", SOURCES)
def test_it_only_adds_lines_is_idempotent_and_reverts_to_the_bytes(script, name, capfdbinary):
    script.write_bytes(SOURCES[name])
    assert patch(script) == 0 and script.read_bytes() == SOURCES[name]
    assert b"+ddpguard.install()" in capfdbinary.readouterr().out
    patch(script, "--write")
    once = script.read_bytes()
    compile(once, name, "exec")
    patch(script, "--write")
    assert script.read_bytes() == once != SOURCES[name]
    patch(script, "--revert")
    assert script.read_bytes() == SOURCES[name]


def test_the_guard_follows_the_header_and_precedes_all_else(script, capfdbinary):
    script.write_bytes(SOURCES["header"])
    patch(script, "--write")
    lines = script.read_bytes().splitlines()
    assert lines[:4] == SOURCES["header"].splitlines()[:4]
    assert [line.split(b"  #")[0] for line in lines[4:]] == [
        b"import ddpguard",
        b"ddpguard.install()",
        b"x = 1",
    ]


@pytest.mark.parametrize(
    "source",
    ["import ddpguard as g\ng.install()\n", "from ddpguard import install as on\non(timeout=5)\n"],
)
def test_a_guard_under_any_alias_is_recognised(script, source):
    script.write_text(source)
    patch(script, "--write")
    assert script.read_text() == source


@pytest.mark.parametrize(
    "prefix",
    [
        "",
        "import os as system\n",
        "from os import environ as env\n",
        "os = 'linux'\n",
        "import os.path\n",
    ],
)
def test_the_local_rank_fix_works_however_os_is_imported(script, prefix):
    script.write_bytes(prefix.encode() + FLAG + b"print(repr(p.parse_args().local_rank))\n")
    patch(script, "--write")

    def parsed(*arguments, **variables):
        env = {"DDPGUARD_DISABLE": "1", "PYTHONPATH": ":".join(sys.path), **variables}
        return subprocess.check_output([sys.executable, script, *arguments], env=env, timeout=60)

    assert (parsed(), parsed(LOCAL_RANK="3"), parsed("--local-rank=2")) == (b"-1\n", b"3\n", b"2\n")


def parse(source, *arguments):
    """Runs a script here, without its two lines for the guard."""
    names = {}
    exec(b"\n".join(line for line in source.splitlines() if b"ddpguard.i" not in line), names)
    return repr(vars(names["p"].parse_args(arguments)))


PARSER = "import argparse\np = argparse.ArgumentParser()\nranks = iter([5])\n"


@pytest.mark.parametrize(
    ("arguments", "under_torchrun"),
    [
        ("'--local_rank', default=0", {"local_rank": 1}),
        ("'--local_rank', default=-1, type=None, required=False", {"local_rank": 1}),
        ("'--local_rank', default='0'", {"local_rank": "1"}),
        ("'--local_rank', type=str", {"local_rank": "1"}),
        ("'--local_rank', type=int, default='0'", {"local_rank": 1}),
        ("'--local_rank', type=int, default=next(ranks)", {"local_rank": 1}),
        ("'--gpu', '--local_rank', type=int, default=0", {"gpu": 1}),
        ("'-g', '--gpu-id', '--local_rank', default=0", {"gpu_id": 1}),
        ("'--local_rank', '--gpu', type=int", {"local_rank": 1}),
        ("'--gpu', '--local_rank', dest='device', type=int", {"device": 1}),
    ],
)
@pytest.mark.parametrize("option", ["--local_rank", "--local-rank"])
def test_an_argument_keeps_its_dest_and_types(
    script, monkeypatch, option, arguments, under_torchrun
):
    source = f"{PARSER}p.add_argument({arguments.replace('--local_rank', option)})\n".encode()
    script.write_bytes(source)
    patch(script, "--write")
    patched = script.read_bytes()
    patch(script, "--write")
    assert script.read_bytes() == patched
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    assert parse(patched) == parse(source)
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert parse(patched) == repr(under_torchrun)
    for spelling in ("--local_rank=2", "--local-rank=2"):
        assert parse(patched, spelling) == parse(source, f"{option}=2")


@pytest.mark.parametrize(
    "statement",
    [
        "p.add_argument('--local_rank')",
        "p.add_argument('--local_rank', default=FIRST)",
        "p.add_argument('--local_rank', type=int, dest=NAME)",
        "p.add_argument('--local_rank', type=int, dest='dist.rank')",
        "p.add_argument(ALIAS, '--local_rank', type=int)",
        "p.add_argument('--local_rank', **options)",
        "p.add_argument('--local_rank', type=int, required=True)",
        "p.add_argument('--local_rank', type=int, nargs='+')",
        "p.add_argument('--local_rank', type=int, action='append')",
        "p.add_argument('--local_rank', type=int, default=argparse.SUPPRESS)",
        "p.add_argument('--local_rank', type=int)\np.set_defaults(local_rank=0)",
        "make().parser.add_argument('--local_rank', type=int)",
        "def add():\n    return p.add_argument('--local_rank', type=int)",
    ],
)
def test_an_argument_whose_meaning_is_unsure_gets_only_a_note(script, statement, capsys):
    source = f"{PARSER}{statement}\n"
    script.write_text(source)
    assert patch(script, "--write") == 0
    assert script.read_text().endswith(source) and "import os" not in script.read_text()
    assert "mend it by hand, since" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("source", "options"),
    [
        (FLAG, ["--guard-only"]),
        (FLAG + b"args = p.parse_args()\nargs.local_rank = int(environ['LOCAL_RANK'])\n", []),
    ],
)
def test_the_local_rank_fix_is_left_out(script, source, options):
    script.write_bytes(source)
    patch(script, "--write", *options)
    assert script.read_bytes().endswith(source)


@pytest.mark.parametrize(
    ("source", "message"), [(b"x = 1\n\ndef f(:\n", "line 3"), (b"\xff\xfe\x00", "line ")]
)
def test_a_file_that_cannot_be_parsed_is_untouched_and_the_rest_are_patched(
    script, source, message, capsys
):
    script.write_bytes(source)
    other = script.with_name("other.py")
    other.write_text("x = 1\n")
    assert main(["patch", str(script), "missing.py", str(other), "--write"]) == 1
    assert f"left untouched: {message}" in capsys.readouterr().err
    assert script.read_bytes() == source and "ddpguard" in other.read_text()


def test_a_link_and_the_mode_survive_and_a_failed_write_loses_nothing(script, monkeypatch):
    script.write_text("x = 1\n")
    script.chmod(0o750)
    link = script.with_name("link.py")
    link.symlink_to(script)
    with monkeypatch.context() as full_disk:
        full_disk.setattr("os.fsync", lambda _: open("/dev/full", "wb", buffering=0).write(b"x"))  # noqa: SIM115
        assert patch(link, "--write") == 1
    assert script.read_text() == "x = 1\n" and len(list(script.parent.iterdir())) == 2
    patch(link, "--write")
    assert (
        link.is_symlink()
        and script.stat().st_mode & 0o777 == 0o750
        and "ddpguard" in script.read_text()
    )
