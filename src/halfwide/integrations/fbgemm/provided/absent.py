"""Names that TorchRec must be able to import, for things that only a real FBGEMM has. Using one raises."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

from torch import nn


def function(name: str, remedy: str = "it needs a real FBGEMM") -> Callable[..., NoReturn]:
    """A function that raises, whatever it is given."""

    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError(f"halfwide's provide_fbgemm_gpu() does not supply {name}; {remedy}")

    return refuse


def class_named(name: str) -> type:
    """A class for annotations and `isinstance`, which can have no instance."""
    return type(name, (), {"__init__": function(name), "__module__": __name__})


def tables_like(adapter: Any) -> type:
    """One of FBGEMM's two classes of trainable tables, which only TorchRec's own sharders try to build.

    It can't be the adapter itself, since the tables of halfwide's sharders derive from both. It has the adapter's
    signature, against which those sharders check `fused_params`.
    """
    remedy = (
        "give DistributedModelParallel the sharders of halfwide.integrations.torchrec, "
        "or import this class from halfwide.integrations.fbgemm"
    )
    refuse = functools.wraps(adapter.__init__)(function(adapter.__name__, remedy))
    return type(adapter.__name__, (nn.Module,), {"__init__": refuse, "__module__": __name__})
