"""Every private name of torch and Triton that halfwide uses."""

from typing import Any

import torch
from torch._compile import _disable_dynamo as disable_dynamo
from torch._guards import TracingContext
from torch.utils._foreach_utils import _foreach_supported_types as foreach_supported_types
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

__all__ = ["disable_dynamo", "foreach_supported_types", "tree_leaves", "tree_map", "tree_map_only"]

any_autocast = torch._C._is_any_autocast_enabled
autocast_off = torch._C._DisableAutocast
assert_async = torch._assert_async
blas_sums_in_fp16 = torch._C._get_cublas_allow_fp16_accumulation
foreach_zero = torch._foreach_zero_
increment_versions = torch._C._increment_version
is_legacy_batched = torch._C._functorch.is_legacy_batchedtensor
is_zero_tensor = torch.Tensor._is_zerotensor
keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph
queue_callback = torch.autograd.Variable._execution_engine.queue_callback
subclasses_off = torch._C.DisableTorchFunctionSubclass
current_gpu = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)


def has_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def has_live_views(tensor: torch.Tensor) -> bool:
    """The tensor and its storage's Python object are two users."""
    return bool(torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) > 2)


def in_tracing_context() -> bool:
    return TracingContext.try_get() is not None


def gluon_reduce_add() -> Any:
    """Gluon's TMA reduction. Before Triton 3.8 the compiler has it, but Gluon has no name for it."""
    from triton.experimental.gluon.language.nvidia.hopper import tma

    if hasattr(tma, "async_atomic_add"):
        return tma.async_atomic_add
    from triton._C.libtriton import ir
    from triton.experimental.gluon.language._core import builtin

    def reduce_add(descriptor: Any, coordinates: Any, source: Any, _semantic: Any = None) -> None:
        values = _semantic._convert_to_ir_values(coordinates, require_i64=False)
        _semantic.builder.create_async_tma_reduce(
            ir.DESCRIPTOR_REDUCE_KIND.ADD, descriptor.handle, values, source.handle
        )

    return builtin(reduce_add)
