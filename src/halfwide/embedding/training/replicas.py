"""Refusing to train fused tables inside a data-parallel wrapper, which would leave each rank with other rows."""

from typing import Any

import torch
from torch import Tensor, nn

from halfwide import _compat
from halfwide.dispatch.replicas import ddp_of


def _leaves_alone(wrapper: Any, module: nn.Module, keeps_gradient: bool) -> bool:
    if wrapper.process_group.size() == 1 and not (keeps_gradient and wrapper.gradient_as_bucket_view):
        return True
    own = [name for name, _ in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))]
    paths = [path for path, child in wrapper.module.named_modules() if child is module]
    return bool(paths) and all(f"{paths[0]}.{name}".lstrip(".") in wrapper.parameters_to_ignore for name in own)


def check_not_replicated(module: nn.Module, anchor: Tensor | None, keeps_gradient: bool) -> None:
    wrapper = None
    if _compat.FSDP_MARK in module.__dict__:
        if keeps_gradient or anchor is None or torch.distributed.get_world_size() > 1:
            wrapper = "FSDP"
    elif (ddp := ddp_of(anchor)) is not None and not _leaves_alone(ddp, module, keeps_gradient):
        wrapper = "DistributedDataParallel"
    if wrapper:
        raise RuntimeError(
            f"tables with a fused optimizer can't train inside {wrapper}, which has no gradient of theirs to average. "
            "For replicas, build them with optimizer=None and use a torch optimizer. For tables that each rank owns "
            "alone, keep the module outside the wrapped one"
        )
