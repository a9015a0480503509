"""Takes the guard's hooks out of a running rank, and puts them back. Import it before `install`."""

from ddpguard._capture.core import patching
from ddpguard._capture.core.state import guard

_patch, _patches = patching.patch, []


def _noting(owner, name, wrap):
    own = vars(owner).get(name)
    wrapper = _patch(owner, name, wrap)
    if vars(owner).get(name) is not own:
        _patches.append((owner, name, own, wrapper))
    return wrapper


def turn(is_on):
    """It always sets them all, so that both sides pay for the interpreter's emptied caches."""
    assert guard.on, guard.status.off
    for owner, name, own, wrapper in _patches:
        setattr(owner, name, wrapper if is_on else own)


patching.patch = _noting
