"""Tuning tables: what measured fastest on a device. The user's table comes first, then the shipped one."""

import functools
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from halfwide.dispatch import files
from halfwide.dispatch.options import ROUTE_NAMES
from halfwide.hardware import Hardware, from_target

FORMAT, VERSION = "halfwide-tuning", 1
SHIPPED = Path(__file__).parent / "shipped"
SHIPPED_SOURCE = "the shipped table"

Entries = dict[str, dict[str, dict[str, Any]]]  # by op, then by the op's key for a problem


class TuningWarning(UserWarning):
    """A tuning table can't be used, and is ignored."""


class Tuned(NamedTuple):
    route: str | None  # None says that nothing beat the rule
    config: Mapping[str, Any] | None
    source: str


def _device(hardware: Hardware) -> dict[str, Any]:
    """What a table must match. Tiles are chosen to fill whole waves, so the count of compute units matters."""
    return {"arch": hardware.arch, "compute_units": hardware.compute_units}


def _file_name(hardware: Hardware) -> str:
    return f"{hardware.arch}-{hardware.compute_units}.json"


def path_in(folder: Path, hardware: Hardware) -> Path:
    """Where a folder of tables keeps the one for this device."""
    return folder / _file_name(hardware)


def _setting() -> str:
    return os.environ.get("HALFWIDE_TUNING", "").strip()


def user_path(hardware: Hardware) -> Path | None:
    """HALFWIDE_TUNING is a .json file, a folder with a file for each kind of device, or "off" for no tables at all."""
    if _setting().lower() in ("off", "0"):
        return None
    place = Path(os.path.expanduser(_setting() or "~/.halfwide"))  # unlike Path's, this allows a user with no home
    return place if place.suffix.lower() == ".json" else path_in(place, hardware)


def _is_entry(entry: Any) -> bool:
    if not isinstance(entry, dict) or entry.get("route", "") not in (None, *ROUTE_NAMES):
        return False
    return isinstance(entry.get("config"), dict | None)


def read(path: Path, hardware: Hardware) -> Entries:
    """Raise a `ValueError` that names the file and the cause, unless it is a sound table for this device."""
    return entries_of(files.read(path, FORMAT, VERSION), str(path), hardware)


def entries_of(document: Any, source: str, hardware: Hardware) -> Entries:
    """As `read`, for a table that has been parsed. Errors name it as `source`."""
    if not isinstance(document, dict) or (document.get("format"), document.get("version")) != (FORMAT, VERSION):
        raise ValueError(f"{source} is not a tuning table of version {VERSION}")
    device, wanted = document.get("device"), _device(hardware)
    if not isinstance(device, dict) or {name: device.get(name) for name in wanted} != wanted:
        raise ValueError(f"{source} was measured on another device: it has {device}, and this is {wanted}")
    entries = document.get("entries")
    if not isinstance(entries, dict) or not all(isinstance(by_key, dict) for by_key in entries.values()):
        raise ValueError(f'{source} is corrupt: "entries" must hold an object for each op')
    for op, by_key in entries.items():
        for key, entry in by_key.items():
            if not _is_entry(entry):
                raise ValueError(f"{source} is corrupt: {op}'s entry {key!r} is {entry!r}")
    return entries


def merge(path: Path, hardware: Hardware, new: Entries, versions: Mapping[str, Any]) -> None:
    """Add entries to a table. Processes that do so at once each keep the others' entries."""
    with files.locked(path, seconds=120):
        entries = read(path, hardware) if path.exists() else {}
        for op, by_key in new.items():
            entries[op] = dict(sorted((entries.get(op, {}) | by_key).items()))
        device = _device(hardware) | {"name": hardware.name}
        files.write(path, FORMAT, VERSION, {"device": device, "versions": dict(versions), "entries": entries})
    loaded.cache_clear()


def _shipped_path(hardware: Hardware) -> Path | None:
    """The table that was measured on this model of card: an H100 and an H200 differ only in their memory.

    Shipped tables are named ARCH-UNITS.json, or ARCH-UNITS-MODEL.json.
    """
    plain = path_in(SHIPPED, hardware)
    for path in (*SHIPPED.glob(plain.name), *sorted(SHIPPED.glob(f"{plain.stem}-*.json"))):
        measured_on = files.read(path, FORMAT, VERSION)["device"]["name"]
        is_its_target = hardware.name in measured_on and hardware == from_target(hardware.arch)  # it has a short name
        if hardware.name == measured_on or is_its_target:
            return path
    return None


@functools.cache
def loaded(hardware: Hardware) -> tuple[tuple[str, Entries], ...]:
    """The tables in force, each with its description. They are read once in a process."""
    if (own := user_path(hardware)) is None:
        return ()
    found = []
    for path, source in ((own, str(own)), (_shipped_path(hardware), SHIPPED_SOURCE)):
        named = path == own and _setting().lower().endswith(".json")
        if path and (named or os.path.exists(path)):
            try:
                found.append((source, read(path, hardware)))
            except ValueError as error:
                warnings.warn(f"ignoring a tuning table: {error}", TuningWarning, stacklevel=2)
    return tuple(found)


def has_shipped(hardware: Hardware) -> bool:
    return any(source == SHIPPED_SOURCE for source, _ in loaded(hardware))


def lookup(hardware: Hardware, op: str, key: str) -> Tuned | None:
    """Even an entry with no route hides the shipped table's."""
    for source, entries in loaded(hardware):
        if entry := entries.get(op, {}).get(key):
            return Tuned(entry["route"], entry.get("config"), source)
    return None
