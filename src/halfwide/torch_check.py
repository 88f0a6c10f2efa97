"""Importing this says so if torch is missing or too old, before another module trips over a name that it lacks.

halfwide does not declare torch as a dependency, since pip would then replace a ROCm or pre-release build with its own.
"""

import re

OLDEST = (2, 11)
_NEEDS = "halfwide needs torch {}.{} or newer".format(*OLDEST)
_REMEDY = "Install the build for your GPU, or for the CPU: https://pytorch.org/get-started/locally/"


def _check() -> None:
    try:
        import torch
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise ModuleNotFoundError(f"{_NEEDS}, and this Python has none. {_REMEDY}", name="torch") from None
    # Only the first two numbers count, so that a pre-release such as 2.11.0a0 passes.
    version = str(getattr(torch, "__version__", f"a folder with no version, {torch}"))
    numbers = re.match(r"(\d+)\.(\d+)", version)
    if numbers is None or tuple(map(int, numbers.groups())) < OLDEST:
        raise ImportError(f"{_NEEDS}, and this Python has {version}. {_REMEDY}", name="torch")


_check()
