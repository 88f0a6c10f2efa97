"""A `fbgemm_gpu` package and `torch.ops.fbgemm` operators: what TorchRec needs in order to train."""

import importlib.util
import sys
import threading

import torch

from halfwide.integrations.dependencies import FBGEMM
from halfwide.integrations.fbgemm.provided import absent, operators, package

_NAMESPACE = "fbgemm"
_lock = threading.Lock()


def _find_real_fbgemm() -> str | None:
    """Where a real FBGEMM is, if there is one."""
    if (module := sys.modules.get(FBGEMM.package)) is not None:
        return f"{module!r} is imported"
    spec = importlib.util.find_spec(FBGEMM.package)
    if spec is not None and spec.origin is not None:  # a folder that an uninstall left behind has no origin
        return f"it is installed at {spec.origin}"
    for name in operators.OPERATORS:
        if hasattr(getattr(torch.ops, _NAMESPACE), name):
            return f"torch.ops.{_NAMESPACE}.{name} is registered"
    return None


def provide_fbgemm_gpu() -> None:
    """Make `import torchrec` work with no FBGEMM installed.

    Call it in each process, before importing TorchRec. A second call does nothing. TorchRec then trains with the
    sharders of `halfwide.integrations.torchrec`. A class or an operator that only a real FBGEMM has raises a
    `NotImplementedError` with its name when it is used.

    Raises:
        RuntimeError: A real FBGEMM is installed or loaded. Nothing has been changed.
    """
    with _lock:
        if isinstance(sys.modules.get(FBGEMM.package), package.ProvidedModule):
            return
        if (found := _find_real_fbgemm()) is not None:
            raise RuntimeError(
                f"provide_fbgemm_gpu() would shadow a real FBGEMM: {found}. Leave out the call, or uninstall FBGEMM"
            )
        operators.register(_NAMESPACE)
        for name in operators.ABSENT:
            setattr(getattr(torch.ops, _NAMESPACE), name, absent.function(f"torch.ops.{_NAMESPACE}.{name}"))
        sys.modules.update(package.build())
