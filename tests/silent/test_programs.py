"""The checks of silent failures, on real training in real processes."""

import ast

import pytest
from support.jobs import PROGRAMS

from ddpguard._cli import report

HERE = PROGRAMS / "silent"


def run_programs(jobs, file, half):
    """Each program's docstring and report."""
    functions = [
        n for n in ast.parse((HERE / file).read_text()).body if isinstance(n, ast.FunctionDef)
    ]
    programs = [f for f in functions if [a.arg for a in f.args.args] == ["rank"]][half::2]
    names = [program.name for program in programs]
    env = {"TEST_MODULE": HERE / file, "TEST_FUNCTIONS": " ".join(names)}
    job = jobs.run(HERE / "in_turn.py", 3, "bare", env=env)
    assert job.status == 0 and "turned itself off" not in job.output
    reports = [report.build([str(jobs.folder / name)]) for name in names]
    # A report also diagnoses by itself, but each warning must have been given live, and once.
    assert job.output.count("warning[") == sum(len(each.findings) for each in reports)
    return list(zip(names, map(ast.get_docstring, programs), reports))


@pytest.mark.parametrize("half", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_wrong_programs_get_their_one_warning(jobs, half):
    expected, found = {}, {}
    for name, docstring, each in run_programs(jobs, "wrong.py", half):
        code, culprits, *mentions = map(str.strip, docstring.split("|"))
        expected[name] = [("warning", code, list(map(int, culprits.split())), mentions, True)]
        found[name] = [
            (
                f.severity,
                f.code,
                f.culprit_ranks,
                [m for m in mentions if m in " ".join([f.summary, *f.evidence, f.fix])],
                any(at.file.endswith(("wrong.py", "prelude.py")) for at in f.locations),
            )
            for f in each.findings
        ]
    assert found == expected


@pytest.mark.parametrize("half", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_correct_programs_stay_quiet(jobs, half):
    programs = run_programs(jobs, "right.py", half)
    assert {name: each.findings for name, _, each in programs if each.findings} == {}
