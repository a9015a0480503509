"""Takes the guard's patches out of a running rank, and puts them back."""

from ddpguard._capture import heartbeat
from ddpguard._capture.core import patching
from ddpguard._capture.core.state import guard


def turn(is_on):
    """Set them all every time, so that both sides pay for the interpreter's emptied caches."""
    assert guard.on, guard.status.off
    patching.set_applied(is_on)


def heartbeat_thread():
    """Return the id that Linux has for it, since `threading.enumerate` does not list it."""
    return guard.attempt.part(heartbeat._Running).heartbeat._task.native_id
