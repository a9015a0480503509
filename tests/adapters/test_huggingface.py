import shutil
import sys

import pytest

pytest.importorskip("accelerate")


def test_accelerate_results_are_those_without_the_guard(example, tmp_path):
    example("accelerate").assert_results_are_unchanged(
        between=lambda: shutil.rmtree(tmp_path / "checkpoints")
    )


@pytest.mark.parametrize(
    ("bug", "mentions"),
    [
        ("gather", ["`gather`", "pad_across_processes", "epoch 0"]),
        ("save", ["`save_state`", "is_main_process"]),
        ("wait", ["`wait_for_everyone`", "is_main_process"]),
    ],
)
def test_accelerates_classic_faults(example, bug, mentions):
    example("accelerate").run(f"--bug={bug}").verdict("collective-mismatch", None, *mentions)


WORK = """
from accelerate import Accelerator, notebook_launcher
from ddpguard.integrations.accelerate import install

def work():
    accelerator = Accelerator(cpu=True)
    install()
    if accelerator.is_main_process:
        accelerator.wait_for_everyone()  # here
    accelerator.gather(torch.ones(1))
"""


def test_notebook_launcher(jobs):
    source = WORK + "notebook_launcher(work, num_processes=2, use_port=os.environ['MASTER_PORT'])"
    jobs.run(source, launcher="python", mode="bare").verdict(
        "collective-mismatch", [0], "wait_for_everyone"
    )


def test_accelerate_launch(jobs):
    script = jobs.write(WORK + "work()")
    line = f'{sys.executable} -m accelerate.commands.launch --multi_gpu --num_processes=2 --main_process_port="$MASTER_PORT" {script}'
    jobs.command(["sh", "-c", line], script=script).wait().verdict("collective-mismatch", [0])


def test_the_trainers_results_are_those_without_the_guard(example):
    pytest.importorskip("transformers")
    example("transformers").assert_results_are_unchanged()


def test_evaluating_on_one_rank(example):
    pytest.importorskip("transformers")
    example("transformers").run("--bug=evaluate").verdict(
        "collective-mismatch", [0], "trainer.evaluate", "step 4"
    )
