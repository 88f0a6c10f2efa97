"""Finding the `DistributedDataParallel` that holds a parameter, inside its forward pass or not.

DDP leaves no mark on a parameter, so a global hook notes each one as it is given its module.
"""

import weakref
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary

from halfwide import _compat

_wrappers: Any = WeakIdKeyDictionary()  # for each parameter, a weak reference to its DDP
_known: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def _note(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if isinstance(parent, DistributedDataParallel) and child is not None:
        _known.add(parent)
        for parameter in child.parameters():
            _wrappers[parameter] = weakref.ref(parent)


def ddp_of(parameter: Tensor | None) -> Any:
    """The DDP around the parameter's module, or None. It may have been told to ignore the parameter."""
    running = _compat.running_ddp()
    if running is not None and running not in _known:  # it was copied, or built before halfwide was imported
        _note(running, "module", running.module)
    wrapper = _wrappers.get(parameter) if _wrappers.data and parameter is not None else None
    return wrapper and wrapper()


nn.modules.module.register_module_module_registration_hook(_note)
