"""What the tests of a changed dependency expect."""

import re

import pytest

from halfwide.integrations import HostChangedError


def change_message(dependency, what):
    """A pattern for the whole message: the name, `what` (a pattern too), the versions tried and the one found."""
    tried = ", ".join(dependency.tried)
    versions = f"(halfwide was tried with {dependency.name} {tried}; found {dependency.installed()})"
    return f"{dependency.name} has changed: .*{what}.* {re.escape(versions)}"


def raises_changed(dependency, what):
    return pytest.raises(HostChangedError, match=change_message(dependency, what))
