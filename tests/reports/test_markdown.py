"""`ddpguard report --markdown`."""

import pytest
from support.records import world
from support.scenes import all_different, mismatched, on_host, stored_run, surveyed

from ddpguard._cli.main import main
from ddpguard._cli.report import build, for_an_issue
from ddpguard._model.finding import Finding
from ddpguard._report.render.anonymous import Anonymiser


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("/home/ada/data/x.pt", "~/data/x.pt"),
        ("open('/mnt/nfs/home/bob/x')", "open('~/x')"),
        ("-I/home/bob/include /Users/eve /root/.cache", "-I~/include ~ ~/.cache"),
        ("/u/cy/x /scratch/cy/y /scratch/ada", "~/x /scratch/<user>/y /scratch/<user>"),
        ("/home/ada/project/ckpt", "./ckpt"),
        ("GPU17, gpu17.lab.example and gpu18.", "<host1>, <host1> and <host3>."),
        ("log_gpu17.txt head:29500", "log_<host1>.txt <host2>:29500"),
        ("files.lab.example, tcp://me:pw@db:1", "<host4>, tcp://<host3>:1"),
        ("[10.1.2.3]:5 fe80::1:2", "[<host3>]:5 <host4>"),
    ],
)
def test_what_is_replaced(text, expected):
    anonymiser = Anonymiser(["gpu17.lab.example", "head"], "/u/cy", "/home/ada/project")
    assert anonymiser.text(text) == expected


def test_what_is_kept():
    text = "127.0.0.1:29500 localhost torch 2.13.0 c10::Error 12:30:45 app/users/head.py:4 header"
    assert Anonymiser(["head", "localhost"], "/root", "/").text(text) == text


def test_names_go_from_inside_messages_too():
    ranks = [on_host(rank, name) for rank, name in zip(world(2), ["atlas", "borealis"])]
    ranks[0].raises("OSError", "atlas cannot read /home/ada/x from borealis")
    text = for_an_issue(surveyed([ranks[0], ranks[1].waits()]))
    assert "<host1> cannot read ~/x from <host2>" in text
    assert [name for name in ("atlas", "borealis", "ada") if name in text] == []


def test_hosts_that_only_the_verdict_names_are_replaced():
    summary = "nothing has been heard from castor, pollux (ranks 4-5) for 12 s"
    evidence = ["hosts: rank 4 on vega, rank 5 on rigel", "process 7 on sirius is stopped"]
    evidence.append("rank 6   host deneb  local rank 0")
    finding = Finding("node-unreachable", "error", "likely", summary, [4], [], evidence)
    text = for_an_issue(surveyed(mismatched(), [finding]))
    assert [
        name for name in ("castor", "pollux", "vega", "rigel", "sirius", "deneb") if name in text
    ] == []


def test_users_text_cannot_leave_its_fence():
    finding = Finding("x` @all", "error", "proven", "a\n````\n# heading\r```", [0], fix="~~~")
    title, verdict, _ = for_an_issue(surveyed(mismatched(), [finding])).split("\n\n")
    opening, *body, closing = verdict.splitlines()
    assert (title, opening, closing) == ("**ddpguard: a finding**", "`````text", "`````")
    assert len(body) == 2 and r"a\n````\n# heading\r```" in body[0]


def test_it_stays_short_when_all_ranks_differ():
    assert len(for_an_issue(surveyed(all_different(512))).splitlines()) <= 40


def test_a_stored_run(tmp_path, capsys):
    run = str(stored_run(tmp_path))
    assert main(["report", run, "--markdown"]) == 0
    text = capsys.readouterr().out
    assert text.startswith("**ddpguard: `collective-mismatch`**") and "dist.barrier()" in text
    assert "rank 1 (<host1>)" in text and f"({build([run]).ranks[0].host})" not in text


def test_only_the_start_of_a_gpus_id_is_kept():
    text = "GPU 2 (H100, GPU-fa4e91c2-7b1d-4c3e-9a55-0d2f6e8b1a47) and GPU-bound code"
    assert Anonymiser([], "", "").text(text) == "GPU 2 (H100, GPU-fa4e) and GPU-bound code"
