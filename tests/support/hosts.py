"""What the tests of a changed host expect."""

import re

import pytest

from halfwide.integrations import HostChangedError


def change_message(host, what):
    """A pattern for the whole message: the host, `what` (a pattern too), the versions tried and the one found."""
    versions = f"(halfwide was tried with {host.name} {', '.join(host.tried)}; found {host.installed()})"
    return f"{host.name} has changed: .*{what}.* {re.escape(versions)}"


def raises_changed(host, what):
    return pytest.raises(HostChangedError, match=change_message(host, what))
