"""Takes five seconds to save when it is asked to end. It does not use torch."""

import signal
import sys
import time


def save(*_):
    time.sleep(5)
    print("saved")
    sys.exit()


signal.signal(signal.SIGTERM, save)
print("ready", flush=True)
time.sleep(999)
