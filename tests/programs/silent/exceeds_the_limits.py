"""Has more DDP wrappers and asserted values than the guard follows."""

from support.prelude import build, say, start

import ddpguard
from ddpguard._capture.core.state import guard

start()
models = [build() for _ in range(5)]
ddpguard.assert_same(**{f"name{n}": n for n in range(33)})
say(f"LISTED {guard.status.unchecked}")
