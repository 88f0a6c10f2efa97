"""Taking paths, user names and host names out of a report that is to be sent to strangers."""

import contextlib
import getpass
import os
import platform
import re
from typing import Any

# These fields hold only halfwide's own words, or the card's. A host named "mi300x" must not erase that card's name.
_OWN_WORDS = {"format", "hardware", "versions", "table", "op", "route", "status", "case", "config", "key", "workload"}

_ROOT = r"(?:[A-Za-z]:[\\/]|~[\w.-]*[\\/]|\.{1,2}[\\/]|\\\\|/(?=[\w.~/]))"
_QUOTED_PATH = re.compile(rf"""(?<=["']){_ROOT}[^"'\n]*(?=["'])""")  # these may hold spaces
_BARE_PATH = re.compile(rf"""(?<![\w>)\]])(?:-[IL])?{_ROOT}[^\s"',;:()\[\]]*""")
_LIBRARY_FILE = re.compile(r".*/((?:halfwide|torch|triton|transformers)/[\w/]+\.py)")
_CODE_FILE = re.compile(r".*/([\w.+-]+\.(?:py|c|cc|cpp|cu|h|hpp|hip|dll|so[\d.]*))")


def _shortened(path: re.Match[str]) -> str:
    """A file of code keeps its name, and one of a library its place in that library, so that tracebacks can be read."""
    forward = re.sub(r"\\+", "/", path[0])
    known = _LIBRARY_FILE.fullmatch(forward) or _CODE_FILE.fullmatch(forward)
    return f"<path>/{known[1]}" if known else "<path>"


def _any_of(names: set[str]) -> str:
    """A pattern for each as a whole word, the longest first. An underscore ends a word, as in torchinductor_NAME."""
    choices = "|".join(map(re.escape, sorted(filter(None, names), key=len, reverse=True))) or "(?!)"
    return rf"(?<![^\W_])(?:{choices})(?![^\W_])"


def _substitutions() -> list[tuple[re.Pattern[str], Any]]:
    home = os.path.expanduser("~")
    folders = re.split(r"[\\/]+", home.rstrip("\\/"))
    users = {folders[-1], *(os.environ.get(name, "") for name in ("USER", "USERNAME", "LOGNAME"))} - {"~"}
    with contextlib.suppress(ImportError, KeyError, OSError):  # a container's user may have no name
        users.add(getpass.getuser())
    hosts = {platform.node(), *(os.environ.get(name, "") for name in ("HOSTNAME", "COMPUTERNAME"))}
    hosts |= {host.partition(".")[0] for host in hosts}
    # The home folder goes first, since it may hold spaces.
    any_spelling = r"[\\/]+".join(map(re.escape, folders)) if len(folders) > 1 else "(?!)"
    return [
        (re.compile(rf"{any_spelling}(?![\w.-])", re.IGNORECASE), "/~"),
        (_QUOTED_PATH, _shortened),
        (_BARE_PATH, _shortened),
        (re.compile(rf"{_any_of(hosts)}(?:\.[\w-]+)*", re.IGNORECASE), "<host>"),
        (re.compile(_any_of(users), re.IGNORECASE), "<user>"),
    ]


def anonymous(report: dict[str, Any]) -> dict[str, Any]:
    """A copy of JSON data, with "<path>", "<user>" and "<host>" for what would name this machine or its owner."""
    substitutions = _substitutions()

    def clean(value: Any, field: str) -> Any:
        if field in _OWN_WORDS:
            return value
        if isinstance(value, dict):
            return {name: clean(member, name) for name, member in value.items()}
        if isinstance(value, list | tuple):
            return [clean(member, field) for member in value]
        if not isinstance(value, str):
            return value
        if field.startswith("HALFWIDE_") and re.search(r"[\\/]|\.json", value, re.IGNORECASE):
            return "<path>"
        for pattern, replacement in substitutions:
            value = pattern.sub(replacement, value)
        return value

    return {name: clean(value, name) for name, value in report.items()}
