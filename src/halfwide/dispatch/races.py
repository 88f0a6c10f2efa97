"""The saved times of calibration races. Their file lies beside the user's tuning table, and may be deleted."""

import functools
import math
import warnings
from pathlib import Path
from typing import Any

from halfwide.dispatch import files, tables
from halfwide.hardware import Hardware

FORMAT, VERSION = "halfwide-calibration", 1
_LOCK_SECONDS = 2

Race = dict[str, dict[str, float]]  # microseconds, by the result's type and then by route


def path_for(hardware: Hardware) -> Path | None:
    """None where there is no calibration: tables are off, or halfwide ships one for this device."""
    table = tables.user_path(hardware)
    if table is None or not hardware.is_gpu or tables.has_shipped(hardware):
        return None
    return table.with_suffix(".calibration.json")


def _is_race(race: Any) -> bool:
    if not (isinstance(race, dict) and all(isinstance(times, dict) for times in race.values())):
        return False
    every_time = [spent for times in race.values() for spent in times.values()]
    return all(type(spent) in (int, float) and 0 < spent < math.inf for spent in every_time)


def _read(path: Path) -> dict[str, Race]:
    races = files.read(path, FORMAT, VERSION).get("races")
    if not (isinstance(races, dict) and all(map(_is_race, races.values()))):
        raise ValueError(f'{path} is corrupt: "races" must hold positive times, by set-up, result type and route')
    return races


@functools.cache
def known(path: Path) -> dict[str, Race]:
    """The races that this process goes by, each under a description of its set-up. The file is read once."""
    try:
        return _read(path) if path.exists() else {}
    except (OSError, ValueError) as error:
        warnings.warn(f"ignoring a saved calibration: {error}", tables.TuningWarning, stacklevel=2)
        return {}


def save(path: Path, setup: str, race: Race) -> None:
    """If another process has saved this set-up since, adopt its times, so that the ranks of a job take one route."""
    in_force = known(path)
    in_force[setup] = race
    if str(path).startswith("~"):  # the user has no home, and would get a folder named "~" in the working directory
        return
    try:
        with files.locked(path, _LOCK_SECONDS):
            saved = _read(path) if path.exists() else {}
            in_force[setup] = saved.setdefault(setup, race)
            files.write(path, FORMAT, VERSION, {"races": saved})
    except (OSError, ValueError, NotImplementedError):
        pass  # no place to write, a file that is not ours to replace, or no locks: the next process races again
