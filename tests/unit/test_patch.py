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
