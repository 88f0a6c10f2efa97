"""Making verl's `EngineRegistry`, through which every worker builds its engine, hand out halfwide's subclasses."""

import functools
from collections.abc import Callable
from typing import Any

import halfwide as hw
from halfwide.integrations.dependencies import VERL
from halfwide.integrations.verl.engine import Settings
from halfwide.integrations.verl.fsdp import FSDPEngine
from halfwide.integrations.verl.megatron import MegatronEngine

_ENGINES: dict[str, Any] = {"fsdp": FSDPEngine, "fsdp2": FSDPEngine, "megatron": MegatronEngine}

_undo: list[Callable[[], None]] = []


class _CallOnArrival:
    """Unpickling this calls `use_fp32_logprobs`."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    def __reduce__(self) -> Any:
        return functools.partial(use_fp32_logprobs, **self.settings._asdict()), ()


def _engine_class(get_stock: Callable[[str, str], Any], settings: Settings, model_type: str, backend: str) -> Any:
    stock = get_stock(model_type, backend)
    if model_type != "language_model":  # a critic has no vocabulary
        return stock
    if backend not in _ENGINES:
        raise ValueError(f"halfwide serves verl's strategies {', '.join(_ENGINES)}, got {backend!r}")
    ours = _ENGINES[backend]
    ours.check_stock(stock)
    return type(stock.__name__, (ours, stock), {"__module__": ours.__module__, "halfwide_settings": settings})


def use_fp32_logprobs(
    *, batch_invariant: bool = False, recompute: bool | None = None, max_scratch: int = hw.DEFAULT_SCRATCH
) -> None:
    """Give the FSDP and Megatron engines that this process builds from now on log-probs and entropy from FP32 logits.

    verl's workers are other processes, so make the call in a module that `model.external_lib` names, as
    `halfwide.integrations.verl.enable` does. It also reaches any worker that is sent this process's `HFModelConfig`.
    It takes the place of `use_fused_kernels`, whatever that is set to. A later call replaces the settings.

    Args:
        batch_invariant: Give a log-prob the same bits in any batch. It covers the head, not the layers below it.
        recompute, max_scratch: As for `halfwide.logprobs`. By default the call takes its fastest schedule that fits.

    Raises:
        ImportError: verl can't be imported.
        HostChangedError: Its registry of engines or its model config has changed. verl is then left as it was.
    """
    registry = VERL.find("workers.engine.base", "EngineRegistry")
    model_config = VERL.find("workers.config.model", "HFModelConfig")
    restore_verl()
    get_stock = VERL.read(registry, "get_engine_cls")
    VERL.check_signature(get_stock, ("model_type", "backend"))
    if "__getstate__" in vars(model_config):
        raise VERL.changed("HFModelConfig has a __getstate__")
    settings = Settings(batch_invariant=batch_invariant, recompute=recompute, max_scratch=max_scratch)

    def __getstate__(config: Any) -> dict[str, Any]:
        # The SFT trainer builds this config, and so imports `external_lib`, only in its driver.
        return {**vars(config), "_halfwide_call": _CallOnArrival(settings)}

    _undo.append(functools.partial(setattr, registry, "get_engine_cls", vars(registry)["get_engine_cls"]))
    _undo.append(functools.partial(delattr, model_config, "__getstate__"))
    registry.get_engine_cls = staticmethod(functools.partial(_engine_class, get_stock, settings))
    model_config.__getstate__ = __getstate__


def restore_verl() -> None:
    """Give the engines that this process builds from now on verl's own log-probs. Those already built keep ours."""
    while _undo:
        _undo.pop()()
