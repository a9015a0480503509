"""Whatever goes wrong around the guard, training ends with the results that it has without it."""

import os
import subprocess
import sys
import time

import pytest
from support.jobs import Jobs
from support.ports import free_port

from ddpguard._record import folders

TRAINING = """
import psutil, shutil
def kill_monitor():
    while True:  # it is the supervisor's child only once it has detached itself
        children = psutil.Process(os.getppid()).parent().children()
        for child in children:
            if "_monitor" in str(child.as_dict(["cmdline"])):
                return child.kill()
        time.sleep(0.02)

def mishap(i):
    {mishap}

mishap(-1)
rank = start()
torch.manual_seed(rank)
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8)))
for i in range(12):
    mishap(i)
    model(torch.randn(4, 4)).pow(2).mean().backward()
    eval(compile("dist.all_reduce(torch.ones(1))", f"site{{i}}.py", "eval"))  # a new note to write
    time.sleep(0.05)
result(*[parameter.grad for parameter in model.parameters()])
dist.destroy_process_group()
"""


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    jobs = Jobs(tmp_path_factory.mktemp("bare"))
    try:
        return jobs.run(TRAINING.format(mishap="pass"), mode="bare").results
    finally:
        jobs.close()


def assert_unharmed(job, expected):
    assert (job.status, job.results) == (0, expected) and len(expected) == 2
    assert "error[" not in job.output and "warning[" not in job.output


@pytest.mark.parametrize(
    "mishap",
    [
        "i == 3 and shutil.rmtree('ddpguard-runs', ignore_errors=True)",
        "i == 3 and setattr(time, 'time', lambda real=time.time: real() + 86400)",
        "i == 3 and rank == 0 and kill_monitor()",
    ],
    ids=["folder deleted", "clock jumps", "monitor killed"],
)
def test_mishaps(jobs, expected, mishap):
    assert_unharmed(jobs.run(TRAINING.format(mishap=mishap), flags=["--timeout=1h"]), expected)


def test_a_store_that_has_frozen(jobs, expected):
    """With a folder each, the ranks count as two hosts."""
    port = free_port()
    serve = f"import torch.distributed as d, time; s = d.TCPStore('127.0.0.1', {port}, 1, True); print('up', flush=True); time.sleep(999)"
    server = jobs.command([sys.executable, "-c", serve]).wait_for("up")
    source = TRAINING.format(
        mishap=f"i == 3 and (os.kill({server.process.pid}, signal.SIGSTOP), time.sleep(4))"
    )
    client = f"store=dist.TCPStore('127.0.0.1', {port}, 1, False), rank=int(os.environ['RANK']), world_size=2"
    ranks = [{"RANK": n, "DDPGUARD_DIR": f"host{n}"} for n in range(2)]
    assert_unharmed(jobs.run(source.replace("start()", f"start({client})"), ranks, "api"), expected)
    assert '"joined"' in (jobs.folder / "host0/attempt-1/events.jsonl").read_text()


@pytest.fixture
def small_disk(jobs):
    disk = jobs.folder / "disk"
    disk.mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=6m", "small", disk], capture_output=True
    ).returncode:
        pytest.skip("needs the right to mount")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.mark.parametrize(
    "mishap",
    [
        "i == -1 and os.system('cat /dev/zero >>disk/filler')",
        "i == 3 and os.system('cat /dev/zero >>disk/filler')",
        "i == -1 and os.system('mount -o remount,ro disk')",
    ],
    ids=["full from the start", "fills up", "read-only"],
)
def test_a_disk_that_is_full_or_read_only(jobs, expected, small_disk, mishap):
    assert_unharmed(jobs.run(TRAINING.format(mishap=mishap), flags=["--dir=disk/run"]), expected)


def test_a_fault_at_any_point_of_any_hook(jobs):
    """Breaks the guard's functions one at a time, each in a process of its own."""
    job = jobs.run(
        """
        import ddpguard._capture.install, ddpguard._capture.core.state as state
        import ast, contextlib, ddpguard._linux.own_processes, pathlib, re, traceback

        with contextlib.suppress(ImportError):
            import torch._dynamo  # once, not in each child

        ddpguard._linux.own_processes._PROGRAM = ""  # hundreds of monitors would take minutes

        nets = {
            (str(path), line)
            for path in pathlib.Path(state.__file__).parent.rglob("*.py")
            for node in ast.walk(ast.parse(path.read_text()))
            if isinstance(node, ast.Try) and re.search("'handle_fault'|'fail'", "".join(map(ast.dump, node.handlers)))
            and "completion" not in "".join(map(ast.dump, node.handlers))
            for line in range(node.lineno, node.handlers[0].lineno)
        }

        def train(broken):
            calls = []

            def trace(frame, event, _):
                code = frame.f_code
                is_guards = "/_capture/" in code.co_filename or "/_record/" in code.co_filename
                if not is_guards or code.co_name in ("safe", "__exit__") or not state.guard.on:
                    return
                name = f"{os.path.basename(code.co_filename)}:{code.co_firstlineno}"
                stack = list(traceback.walk_stack(frame.f_back)) if broken in (None, name) else []
                if any((f.f_code.co_filename.partition(' (')[0], line) in nets for f, line in stack[:12]):
                    calls.append(name)
                    if name == broken:
                        raise OSError("injected")

            sys.settrace(trace)
            start(store=dist.HashStore(), rank=0, world_size=1)
            model, optimizer = build(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))
            for _ in torch.utils.data.DataLoader(range(5)):
                dist.all_reduce(step(model, optimizer), group=dist.new_group())
            sys.settrace(None)
            result(*model.parameters())
            return calls

        def in_child(broken):
            if os.fork() == 0:
                calls = train(broken)
                if broken is None:
                    open("calls", "w").write(" ".join(dict.fromkeys(calls)))
                state.guard.on = False
                os._exit(0)
            assert os.wait()[1] == 0, broken

        in_child(None)
        names = open("calls").read().split()
        for name in names:
            in_child(name)
        say(f"broke {len(names)}")
        """,
        launcher="python",
    )
    broken = int(job.output.partition("broke ")[2].split()[0])
    assert broken > 60
    assert (len(job.results), len(set(job.results))) == (broken + 1, 1)


def test_old_runs_are_pruned_but_never_recent_or_foreign_ones(tmp_path):
    def make(name, age, *foreign):
        attempt = tmp_path / name / "attempt-1"
        attempt.mkdir(parents=True)
        for path in [attempt / "events.jsonl", *(tmp_path / name / file for file in foreign)]:
            path.touch()
        for path in (tmp_path / name).rglob("*"):
            os.utime(path, (time.time() - age,) * 2)

    make("2020-01-01T00-00-00", 60)
    make("2020-01-01T00-00-01", 10**6, "notes.txt")
    make("keep-this", 10**6)
    for second in range(10, 40):
        make(f"2020-01-01T00-00-{second}", 10**6)
    folders.new_run_folder(str(tmp_path))
    left = sorted(path.name for path in tmp_path.iterdir() if path.is_dir())
    assert len(left) == folders.RUNS_KEPT + 3
    assert (left[:3], left[-1]) == (
        ["2020-01-01T00-00-00", "2020-01-01T00-00-01", "2020-01-01T00-00-21"],
        "keep-this",
    )


def test_records_hold_no_tensor_data_and_no_secret(jobs):
    source = "start(); dist.all_reduce(torch.tensor(list(b'TENSOR-CONTENTS'.lower()), dtype=torch.uint8))"
    jobs.run(source, 1, env={"API_TOKEN": "hunter-two"}).assert_healthy()
    written = b"".join(
        path.read_bytes() for path in (jobs.folder / "ddpguard-runs").rglob("rank-*.ring")
    )
    notes = b"".join(
        path.read_bytes() for path in (jobs.folder / "ddpguard-runs").rglob("rank-*.notes")
    )
    assert b"tensor-contents" not in written and b"hunter-two" not in written + notes
    assert b"WORLD_SIZE" in notes
