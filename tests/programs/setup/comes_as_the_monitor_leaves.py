"""Rank 0 sets up while the monitor, which has given its verdict, is closing."""

import os

from support.prelude import start, wait_for_file

from ddpguard._linux import own_processes
from ddpguard._record.monitor_launch import MonitorLauncher

if os.environ["RANK"] == "0":

    def ensure_running(self, original=MonitorLauncher.ensure_running):
        original(self)
        open("came", "w").close()

    MonitorLauncher.ensure_running = ensure_running
    MonitorLauncher.revive = lambda *_, **__: None  # as when set-up keeps the GIL
    wait_for_file("leaving")
else:
    linger = f"""
def close(_):
    open({os.path.abspath("leaving")!r}, "w").close()
    for _ in range(6000):
        os.path.exists({os.path.abspath("came")!r}) or time.sleep(0.02)
import time, ddpguard._monitor.cluster.coordinator as cluster
cluster.Coordinator.close = close
"""
    own_processes._PROGRAM = own_processes._PROGRAM.replace(
        "runpy.run_module(", linger + "runpy.run_module("
    )
start()
