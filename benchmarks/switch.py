"""Takes the guard's patches out of a running rank, and puts them back."""

from ddpguard._capture.core import patching
from ddpguard._capture.core.state import guard


def turn(is_on):
    """Set them all every time, so that both sides pay for the interpreter's emptied caches."""
    assert guard.on, guard.status.off
    patching.set_applied(is_on)
