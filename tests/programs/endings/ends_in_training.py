"""Rank 1 ends in the middle of training, in the way that the variant names."""

import ctypes
import os
import signal
import sys
import threading
import time

from support.prelude import build, start, step, variant

rank = start()
model, optimizer = build()
for i in range(20):
    if rank == 1 and i == 5:
        if variant() == "raises_beside_a_thread":
            threading.Thread(target=time.sleep, args=(999,)).start()
            1 / 0  # here: raises_beside_a_thread
        elif variant() == "crashes":
            ctypes.string_at(0)  # here: crashes
        elif variant() == "exit_0":
            sys.exit(0)  # here: exit_0
        elif variant() == "exit_3":
            sys.exit(3)  # here: exit_3
        elif variant() == "os_exit_0":
            os._exit(0)  # here: os_exit_0
        else:
            os.kill(os.getpid(), signal.Signals[variant()])
    step(model, optimizer)
