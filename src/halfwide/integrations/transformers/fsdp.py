"""Refusing FSDP2's `output_dtype` where it would round what the head computed.

The cast is a hook of the unit, which may be a wrapper around the model, and runs after all of our code. So the policy
is read from torch's own list of units.
"""

import sys
from typing import Any

import torch

from halfwide._compat import disable_dynamo
from halfwide.tiling.operands import HALF_TYPES


def _rounding_units() -> list[torch.nn.Module]:
    composable = sys.modules.get("torch.distributed._composable_state")
    states = list(getattr(composable, "_module_state_mapping", {}).items())
    policies = [(unit, getattr(state(), "_mp_policy", None)) for unit, state in states]
    return [unit for unit, policy in policies if getattr(policy, "output_dtype", None) in HALF_TYPES]


def _any_unit_rounds() -> bool:
    return bool(_rounding_units())


# This is `torch.compiler.assume_constant_result`, without importing the compiler.
vars(_any_unit_rounds)["_dynamo_marked_constant"] = True


@disable_dynamo
def _refuse_around(model: Any) -> None:
    head = model.get_output_embeddings()
    inside = set(head.modules())
    for unit in _rounding_units():
        if unit in inside or any(module is head for module in unit.modules()):
            raise TypeError(
                f"FSDP2's output_dtype on {type(unit).__name__} would round the FP32 results of the head to 16 bits; "
                "give the root and the head a MixedPrecisionPolicy with output_dtype=None"
            )


def check_not_rounded(model: Any) -> None:
    if _any_unit_rounds():
        _refuse_around(model)
