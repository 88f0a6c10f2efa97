"""What the FSDP and the Megatron engine share.

Both take verl's unfused path, on which the model's own forward calls its head. verl's fused kernels read the head's
weight alone, and so would drop a scale, a soft cap, an adapter and the hooks that gather the weight.
"""

from typing import Any, NamedTuple

from torch import Tensor

import halfwide as hw
from halfwide.integrations.dependencies import VERL

LEAST_TEMPERATURE = 1e-8  # what verl puts in place of zero


class Settings(NamedTuple):
    """Keywords of `hw.token_statistics`."""

    batch_invariant: bool
    recompute: bool | None
    max_scratch: int


class Engine:
    """The first base of an engine's class. The last is verl's own."""

    halfwide_settings: Settings
    model_config: Any
    engine_config: Any
    module: Any

    def __init__(self, model_config: Any, engine_config: Any, *args: Any, **kwargs: Any) -> None:
        for config in (model_config, engine_config):
            VERL.read(config, "use_fused_kernels")
            vars(config)["use_fused_kernels"] = False  # verl freezes the field against assignment
        base: Any = super()
        base.__init__(model_config, engine_config, *args, **kwargs)


def wanted_outputs(entropy: bool, sum_pi_squared: bool) -> list[str]:
    """The `outputs` of `hw.token_statistics`."""
    return ["entropy"] * bool(entropy) + ["log_collision"] * bool(sum_pi_squared)


def model_outputs(found: hw.TokenStatistics) -> dict[str, Tensor]:
    """The statistics under verl's names."""
    outputs = {"log_probs": found.logprob}
    if found.entropy is not None:
        outputs["entropy"] = found.entropy
    if found.log_collision is not None:
        outputs["sum_pi_squared"] = found.log_collision.exp()
    return outputs
