"""Makes DDP's timing on rank 1 seem equal to that of the step before."""

from unittest.mock import ANY

from support.prelude import build, latest_call_at, start, step

from ddpguard._capture.core.ddp_state import DdpStates
from ddpguard._capture.core.state import guard
from ddpguard._model import view
from ddpguard._record import layout

rank = start()
model, optimizer = build()
recorder, (replica,) = guard.recorder, guard.process.part(DdpStates).values()


def step_with_a_tie():
    count = recorder.count
    if rank == 1:
        replica.ready_times[0] = ANY
    step(model, optimizer)
    assert (
        rank == 0
        or not recorder.ring[latest_call_at(recorder) + layout.FLAGS_OFFSET] & view.IN_BACKWARD
    )
    assert (recorder.count, recorder.latest.state) == (count + 1, view.DONE)
    assert guard.status.unused is None


for _ in range(3):
    step(model, optimizer)
step_with_a_tie()
