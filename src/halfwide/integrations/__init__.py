"""One package for each dependency: a library that halfwide plugs into. None imports its dependency until it needs to.

They use only the public API, and `halfwide.adapters`.
"""

from halfwide.integrations.dependencies import HostChangedError

__all__ = ["HostChangedError"]
