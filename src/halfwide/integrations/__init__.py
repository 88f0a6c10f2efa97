"""One module for each host library. None imports its host until it needs to."""

from halfwide.integrations.hosts import HostChangedError

__all__ = ["HostChangedError"]
