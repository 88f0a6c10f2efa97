"""The activations that the kernels fuse. `kernels/activations.py` has each one's device function, under its name."""

import math
from dataclasses import dataclass

from halfwide.dispatch.arguments import as_float, check_kind

GATED = ("swiglu", "geglu", "geglu_tanh", "clamped_swiglu")
UNGATED = ("gelu", "gelu_tanh", "relu2")
NAMES = *GATED, *UNGATED


def check_name(name: str) -> None:
    if name not in NAMES:
        raise ValueError(f"no activation is named {name!r}; the names are {', '.join(NAMES)}, or pass a function")


@dataclass(frozen=True)
class Activation:
    """An activation that `moe` and `grouped_mlp` fuse, with its settings.

    A gated one is `f(gate) * up`, and takes twice the features that it gives.

    "clamped_swiglu" is gpt-oss's: `g * sigmoid(alpha * g) * (u + 1)`, where g is the gate capped at `limit`, and u is
    `up` clamped to plus or minus `limit`.

    Attributes:
        name: Gated: "swiglu", "geglu", "geglu_tanh" or "clamped_swiglu". Ungated: "gelu", "gelu_tanh" or "relu2".
        interleaved: Gate and up features alternate, where otherwise all of the gate's come first.
        alpha, limit: Of "clamped_swiglu". `limit` may be infinite.

    Raises:
        TypeError: A field is of the wrong kind.
        ValueError: The name is unknown, a setting is out of range, or this activation has no such setting.
    """

    name: str
    interleaved: bool = False
    alpha: float = 1.702
    limit: float = 7.0

    def __post_init__(self) -> None:
        check_kind("an activation's name", self.name, str, "a string")
        check_name(self.name)
        check_kind("interleaved", self.interleaved, bool, "True or False")
        # As Python floats, since Triton takes no NumPy one.
        object.__setattr__(self, "alpha", as_float("alpha", self.alpha))
        object.__setattr__(self, "limit", as_float("limit", self.limit))
        if self.interleaved and not self.gated:
            raise ValueError(f"{self.name} has no gate, so it can't be interleaved")
        if not (abs(self.alpha) < math.inf and self.limit > 0):
            raise ValueError(f"alpha must be finite and limit positive, got {self.alpha} and {self.limit}")
        if self.name != "clamped_swiglu" and (self.alpha != Activation.alpha or self.limit != Activation.limit):
            raise ValueError(f"alpha and limit belong to clamped_swiglu, and {self.name} would ignore them")

    @property
    def gated(self) -> bool:
        return self.name in GATED
