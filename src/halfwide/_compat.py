"""Every private name of torch and Triton that halfwide uses, each with a way round it.

A name is looked up once. Where it exists, callers get the object itself, with no wrapper to pay for on a hot path.
Where it does not, it joins `missing` and they get a fallback: the public way, or else an answer that is slower but
always safe, or else a function that raises and names the feature that is lost.

torch's names are looked up on import. Those of Triton, the compiler and `torch.distributed` wait for their first use,
so that importing halfwide imports none of them.
"""

import contextlib
import copy
import ctypes
import functools
import importlib.util
import inspect
import pkgutil
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.parallel import DistributedDataParallel

T = TypeVar("T")
Function = TypeVar("Function", bound=Callable[..., Any])

missing: set[str] = set()  # the names that were looked up and not found


def _find(path: str, fallback: Any = None) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        missing.add(path)
        return fallback


def _refuse(path: str, feature: str, *args: Any) -> NoReturn:
    missing.add(path)
    raise NotImplementedError(f"{feature} needs {path}, which torch {torch.__version__} lacks; upgrade halfwide")


def _needed(path: str, feature: str) -> Any:
    """For a function with no way round it. If it is missing, calling the result raises."""
    return _find(path, functools.partial(_refuse, path, feature))


def _reader(path: str, fallback: Callable[[], T]) -> Callable[[], T]:
    """For a variable that changes: a function that reads it, and runs no Python."""
    owner, _, name = path.rpartition(".")
    return fallback if _find(path, ...) is ... else functools.partial(getattr, _find(owner), name)


def _member(owner: Any, name: str, feature: str) -> Any:
    """For an attribute that only instances have."""
    return getattr(owner, name) if hasattr(owner, name) else _refuse(f"{type(owner).__name__}.{name}", feature)


# The compiler

# Nothing is compiled until this module is loaded. If it is renamed, we take the compiler to be always loaded.
COMPILER_MODULE = "torch._dynamo" if importlib.util.find_spec("torch._dynamo") else "torch"


def constant_in_graphs(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without importing the compiler. At worst the graph breaks."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def with_static_shape(tensor: Tensor) -> Tensor:
    """`torch._dynamo.mark_static`, without importing the compiler. At worst a graph is compiled once more."""
    vars(tensor)["_dynamo_static_indices"] = set(range(tensor.dim()))
    return tensor


def _disable_on_call(function: Any) -> Any:
    return functools.wraps(function)(lambda *args, **kwargs: torch.compiler.disable(function)(*args, **kwargs))


# `torch.compiler.disable`, which imports the compiler only when the decorated function is called.
disable_dynamo: Callable[[Function], Function] = _find("torch._compile._disable_dynamo", _disable_on_call)
# Some versions of Dynamo always take `is_exporting()` for true.
in_export = _reader("torch.compiler._is_exporting_flag", torch.compiler.is_exporting)
_tracing_context = _find("torch._guards.TracingContext.try_get", lambda: torch.compiler.is_compiling() or None)


def in_tracing_context() -> bool:
    return _tracing_context() is not None


def keep_out_of_graphs(*classes: type) -> None:
    """Make Dynamo break its graph at an op on a tensor of these classes. This imports the compiler."""
    path = "torch._dynamo.config.nontraceable_tensor_subclasses"
    if (untraced := _find(path)) is None:
        _refuse(path, "keeping the tables' gradient for step()")
    untraced.update(classes)


@functools.cache
def _compiled_autograd_flag() -> Callable[[], bool]:
    path = "torch._dynamo.compiled_autograd.in_compiled_autograd_region"
    return _reader(path, functools.partial(_refuse, path, "updating tables at the end of a backward pass"))


def in_compiled_autograd() -> bool:
    return COMPILER_MODULE in sys.modules and _compiled_autograd_flag()()


# Nested lists, tuples and dicts


def _tree_map(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    if isinstance(tree, dict):
        return {key: _tree_map(function, tree[key], *[other[key] for other in others]) for key in tree}
    if not isinstance(tree, list | tuple) or isinstance(tree, torch.Size):
        return function(tree, *others)
    members = [_tree_map(function, *branches) for branches in zip(tree, *others, strict=True)]
    return getattr(tree, "_make", type(tree))(members)


def _tree_map_only(kind: type, function: Callable[[Any], Any], tree: Any) -> Any:
    return _tree_map(lambda leaf: function(leaf) if isinstance(leaf, kind) else leaf, tree)


def _tree_leaves(tree: Any) -> list[Any]:
    leaves: list[Any] = []
    _tree_map(leaves.append, tree)
    return leaves


tree_map = _find("torch.utils._pytree.tree_map", _tree_map)
tree_map_only = _find("torch.utils._pytree.tree_map_only", _tree_map_only)
tree_leaves = _find("torch.utils._pytree.tree_leaves", _tree_leaves)


# Tensors


def _has_no_memory(tensor: Tensor) -> bool:
    """True of a lazy zero, and of wrappers that callers may safely treat like one."""
    try:
        return tensor.untyped_storage().nbytes() > 0 and not tensor.is_meta and tensor.data_ptr() == 0
    except RuntimeError:
        return True


def _has_no_storage(tensor: Tensor) -> bool:
    try:
        tensor.untyped_storage()
    except RuntimeError:
        return True
    return False


class _OnMetaStorage(type):
    def __instancecheck__(cls, value: Any) -> bool:
        is_subclass = isinstance(value, Tensor) and type(value) is not Tensor and not _has_no_storage(value)
        return is_subclass and value.untyped_storage().device.type == "meta"


def _assert_now(condition: Tensor, message: str) -> None:
    if not (condition.is_meta or isinstance(condition, FakeTensor) or condition.item()):
        raise RuntimeError(message)


FakeTensor = _find("torch._subclasses.FakeTensor", _OnMetaStorage("FakeTensor", (), {}))  # only for `isinstance`
is_zero_tensor: Callable[[Tensor], bool] = _find("torch.Tensor._is_zerotensor", _has_no_memory)
is_legacy_batched: Callable[[Tensor], bool] = _find("torch._C._functorch.is_legacy_batchedtensor", _has_no_storage)
assert_async = _find("torch._assert_async", _assert_now)
foreach_zero = _find("torch._foreach_zero_", lambda tensors: [tensor.zero_() for tensor in tensors])
foreach_supported_types: list[type] = _find("torch.utils._foreach_utils._foreach_supported_types", [])
increment_versions = _find("torch._C._increment_version", torch.autograd.graph.increment_version)
_subclasses_off = _find("torch._C.DisableTorchFunctionSubclass")
version_of: Callable[[Tensor], int] = _needed("torch.Tensor._version.__get__", "noticing a write to a tensor")
_tensor_guards = _find("torch._C._dynamo.guards.TensorGuards")
_storage_users = _find("torch._C._storage_Use_Count")
_storage_address = _find("torch.UntypedStorage._cdata.__get__")


def guard_like(tensors: Sequence[Tensor], of_any_length: Sequence[Tensor]) -> Callable[..., bool]:
    """The compiler's test of whether other tensors are like these, but for their values and some vectors' lengths.

    It compares class, type, device, shape, strides, `requires_grad` and dispatch keys. Those tell of lazy views, and
    of dispatch modes, transforms, traces and autocast in this thread. If torch has no such test, nothing passes.
    """
    if _tensor_guards is None:
        return lambda *others: False
    sizes = [[None] if any(own is other for other in of_any_length) else list(own.shape) for own in tensors]
    strides = [list(own.stride()) for own in tensors]
    check: Callable[..., bool] = _tensor_guards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check
    return check


def without_subclasses(function: Callable[..., Any], args: Any = (), kwargs: Any = None) -> Any:
    """Call `function` with each tensor subclass's `__torch_function__` turned off."""
    if _subclasses_off is None:
        return Tensor.__torch_function__(function, (), args, kwargs)
    with _subclasses_off():
        return function(*args, **(kwargs or {}))


def reattach_hooks(tensor: Tensor) -> None:
    """After `torch.utils.swap_tensors`, a tensor that ever had hooks still takes new ones, but never calls them."""
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if (hooks := getattr(tensor, name, None)) is not None:
            setattr(tensor, name, hooks)


def has_live_views(tensor: Tensor) -> bool:
    """Whether another tensor may share the storage. The tensor and its storage's Python object are two users."""
    return not (_storage_users and _storage_address and _storage_users(_storage_address(tensor.untyped_storage())) <= 2)


# Autocast, and the GPU


@contextlib.contextmanager
def _each_autocast_off() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for device_type in filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps", "xpu")):
            stack.enter_context(torch.autocast(device_type, enabled=False))
        yield


def _open_gpu_runtime() -> ctypes.CDLL:
    if sys.platform == "win32":
        return ctypes.CDLL(f"amdhip64_{torch.version.hip.split('.')[0]}.dll" if torch.version.hip else "nvcuda.dll")
    return ctypes.CDLL("libamdhip64.so" if torch.version.hip else "libcuda.so.1")


# Only a quick way out: where it is true, callers go on to ask about their own device.
any_autocast: Callable[[], bool] = _find("torch._C._is_any_autocast_enabled", lambda: True)
autocast_off: Callable[[], AbstractContextManager[Any]] = _find("torch._C._DisableAutocast", _each_autocast_off)
blas_sums_in_fp16: Callable[[], bool] = _find(
    "torch._C._get_cublas_allow_fp16_accumulation", lambda: torch.backends.cuda.matmul.allow_fp16_accumulation
)
current_gpu: Callable[[], int] = torch.cuda.current_device
if torch.backends.cuda.is_built():
    current_gpu = _find("torch._C._cuda_getDevice", current_gpu)
# Inductor's allocator for the current GPU, which skips the dispatcher.
empty_on_gpu: Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor] = _find(
    "torch._C._dynamo.guards._empty_strided_cuda",
    lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cuda"),
)
gpu_runtime_library: Callable[[], Any] = _find("torch.cuda._utils._get_gpu_runtime_library", _open_gpu_runtime)
grouped_mm: Callable[[Tensor, Tensor, Tensor], Tensor] = _find(
    "torch._grouped_mm", lambda a, b, ends: nn.functional.grouped_mm(a, b, offs=ends)
)
spin_gpu: Callable[[int], None] = _needed("torch.cuda._sleep", "timing queued calls")  # for so many cycles


# The dispatcher


class _NoDispatchMode:
    def __init__(self) -> None:
        _refuse(" and ".join(sorted(path for path in missing if "._python_dispatch." in path)), "explain")


dispatch_modes = _find("torch.utils._python_dispatch._get_current_dispatch_mode_stack", list)
TorchDispatchMode = _find("torch.utils._python_dispatch.TorchDispatchMode", _NoDispatchMode)
if dispatch_modes is list:  # then no one can see that `explain` is running
    TorchDispatchMode = _NoDispatchMode
# To claim a mode is safe: every call then goes through its operator.
count_dispatch_modes: Callable[[], int] = _find("torch._C._len_torch_dispatch_stack", lambda: 1)
in_jit_trace: Callable[[], bool] = _find("torch._C._is_tracing", torch.jit.is_tracing)  # type: ignore[attr-defined]
autograd_off = _find("torch._C._AutoDispatchBelowAutograd", contextlib.nullcontext)
# These take the dispatch keys that an operator's autograd kernel is given.
keys_below_autograd = _find(
    "torch._C._after_autograd_keyset.__and__", lambda keys: keys.remove(keys.highestPriorityTypeId())
)
key_bits = _find("torch._C.DispatchKeySet.raw_repr", lambda keys: None)
_keys_from_bits = _find("torch._C.DispatchKeySet.from_raw_repr")


@functools.cache
def only_device_is_left(bits: int | None) -> bool:
    """Whether no subclass, mode or lazy view lies between autograd and an operator's body, going by `key_bits`."""
    keys: Any = bits and _keys_from_bits and keys_below_autograd(_keys_from_bits(bits))
    return bool(keys) and keys.highestPriorityTypeId().name in ("CUDA", "CPU")


# Forward mode and torch.func


class _Untransformable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any) -> None:
        pass


_PROBE = torch.empty(0, device="cpu")


@constant_in_graphs
def _probe_func_transform() -> bool:
    """Every transform refuses a Function that has no `setup_context`."""
    try:
        _Untransformable.apply()
    except RuntimeError:
        return True
    return False


@constant_in_graphs
def _probe_dual_level() -> int:
    """Outside forward mode, unpacking a tensor gives back the tensor itself."""
    return -1 if forward_ad.unpack_dual(_PROBE).primal is _PROBE else 0


@contextlib.contextmanager
def _leave_inference_mode() -> Iterator[None]:
    """That turns on both modes of autograd, so reverse mode is put back."""
    records = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(records):
        yield


dual_level = _reader("torch.autograd.forward_ad._current_level", _probe_dual_level)  # negative outside forward mode
_set_forward_grad = _find("torch.autograd.forward_ad._set_fwd_grad_enabled")
forward_grad_on = functools.partial(_set_forward_grad, True) if _set_forward_grad else _leave_inference_mode
is_forward_grad_enabled = _needed("torch._C._is_fwd_grad_enabled", "a layer with main_grad under no_grad")
in_func_transform: Callable[[], bool] = _find("torch._C._are_functorch_transforms_active", _probe_func_transform)
_func_transforms = _find("torch._C._functorch.get_interpreter_stack", list)


def in_functionalize() -> bool:
    """Within `torch.func.functionalize`, which takes operators but no Function. If we can't tell, torch raises."""
    stack = () if torch.compiler.is_compiling() else _func_transforms()
    return any(layer.key().name == "Functionalize" for layer in stack or ())


# The running backward pass

NO_PASS = -1


def _pass_without_number() -> int:
    from torch.utils.module_tracker import ModuleTracker

    if ModuleTracker().is_bw:
        _refuse("torch._C._current_graph_task_id", "main_grad, or a table update that waits")
    return NO_PASS


current_pass: Callable[[], int] = _find("torch._C._current_graph_task_id", _pass_without_number)
# False under `backward(inputs=...)` and `autograd.grad`. Callers then ask `will_execute`, which is always right.
wants_everything: Callable[[], bool] = _find(
    "torch.autograd.Variable._execution_engine.is_checkpoint_valid", lambda: current_pass() == NO_PASS
)
will_execute = _needed("torch._C._will_engine_execute_node", "a backward pass for only some inputs")
CAN_ASK_ENGINE = not isinstance(will_execute, functools.partial)
queue_callback = _needed("torch.autograd.Variable._execution_engine.queue_callback", "waiting for the end of a pass")
keeps_graph: Callable[[], bool] = _find("torch._C._autograd._get_current_graph_task_keep_graph", lambda: True)
_saved_tensor_hooks = _find("torch._C._autograd._top_saved_tensors_default_hooks")


def has_saved_tensor_hooks() -> bool:
    """Whether such hooks may be set, as under a checkpoint."""
    return _saved_tensor_hooks is None or _saved_tensor_hooks(False) is not None


def overflow_flags(scaler: Any, optimizer: Any) -> dict[torch.device, Tensor] | None:
    """By device, what a `GradScaler` found in this optimizer's gradients. None until it has unscaled them."""
    state = scaler._per_optimizer_states[id(optimizer)]
    return None if state["stage"].name == "READY" else state["found_inf_per_device"]


def scaler_device(scaler: Any) -> torch.device:
    return torch.device(scaler._scale.device)


# Modules and their wrappers

# Names that halfwide recognises when torch shows them, and never looks up.
FSDP_MARK = "_is_fsdp_managed_module"  # an attribute of each module inside FSDP
REPLICA_MARK = "_is_replica"  # an attribute of `nn.DataParallel`'s copies
VERSION_ATTRIBUTE = "_version"
IS_ZERO_TENSOR = "_is_zerotensor"
FOREACH_ZERO = "_foreach_zero_"
FOREACH_UNSCALE = "_amp_foreach_non_finite_check_and_unscale_"
ALL_GATHER_NODES = "_AllGatherBackward", "_AllGatherBaseBackward"


def _ddp_on_call_stack() -> Any:
    owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return next((owner for owner in owners if isinstance(owner, DistributedDataParallel)), None)


running_ddp = _reader("torch.nn.parallel.DistributedDataParallel._active_ddp_module", _ddp_on_call_stack)


def ddp_parameters(ddp: Any) -> list[Tensor]:
    """Those whose gradients it averages."""
    return getattr(ddp, "_module_parameters", None) or [
        parameter for name, parameter in ddp.module.named_parameters() if name not in ddp.parameters_to_ignore
    ]


def forward_hooks(module: nn.Module, before: bool) -> list[tuple[Callable[..., Any], bool]]:
    """The hooks that run before the module's `forward`, or after it, each with whether it takes keyword arguments."""
    name, feature = "_forward_pre_hooks" if before else "_forward_hooks", "replacing the forward pass of a layer"
    hooks = _member(module, name, feature)
    return [(hook, key in _member(module, f"{name}_with_kwargs", feature)) for key, hook in hooks.items()]


def _unknown_hook(*args: Any) -> None:
    """Stands for hooks that can't be listed."""


def all_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    """The forward and backward hooks that a call of the module would run, with those that are set for all modules.

    Where they can't be listed, every module seems to have one, so that no caller skips its call.
    """
    shared = nn.modules.module
    try:
        tables = (
            shared._global_forward_pre_hooks,
            shared._global_forward_hooks,
            shared._global_backward_pre_hooks,
            shared._global_backward_hooks,
            module._forward_pre_hooks,
            module._forward_hooks,
            module._backward_pre_hooks,
            module._backward_hooks,
        )
    except AttributeError as error:
        missing.add(f"Module.{error.name}")
        return [_unknown_hook]
    return [hook for table in tables if table for hook in table.values()]


def group_named(name: str) -> Any:
    """The process group with this `group_name`. An operator can take a name, but no group."""
    path = "torch.distributed.distributed_c10d._resolve_process_group"
    return _needed(path, "tracing a sharded sample, or sharded log-probs at listed ids")(name)


def _fsdp_states(feature: str) -> list[tuple[nn.Module, Any]]:
    """Each unit of FSDP2 in this process, with its state."""
    unit_class = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", None)
    if unit_class is None or not unit_class.__subclasses__():  # `fully_shard` makes a subclass for each kind of unit
        return []
    units = _needed("torch.distributed._composable_state._module_state_mapping.items", feature)()
    states = [(unit, reference()) for unit, reference in list(units) if isinstance(unit, unit_class)]
    return [(unit, state) for unit, state in states if state is not None]


def fsdp_policies() -> list[tuple[nn.Module, Any]]:
    """Each unit of FSDP2 in this process, with its `MixedPrecisionPolicy`."""
    feature = "the FP32 head beside FSDP2"
    return [(unit, _member(state, "_mp_policy", feature)) for unit, state in _fsdp_states(feature)]


def fsdp_shard_dims() -> Iterator[tuple[Any, int]]:
    """Each mesh that FSDP2 shards parameters over in this process, with the dimension."""
    feature = "a DTensor head beside FSDP2"
    for _, state in _fsdp_states(feature):
        has_several = hasattr(state, "_fsdp_param_groups")  # not yet in torch 2.11
        groups = state._fsdp_param_groups if has_several else [_member(state, "_fsdp_param_group", feature)]
        for group in filter(None, groups):
            for name in ("mesh_info", "post_forward_mesh_info"):
                if (info := _member(group, name, feature)) is not None and info.shard_mesh_dim is not None:
                    yield info.mesh, info.shard_mesh_dim


def sharded_like(other: Any, vector: Tensor, group: Any) -> Any:
    """A `vector` of one element as a ShardedTensor, if `other` is one. Only for TorchRec, which is built on them.

    Each rank has the whole of it, so that it fits any other sharding plan.
    """
    sharded = importlib.import_module("torch.distributed._shard.sharded_tensor")
    if not isinstance(other, sharded.ShardedTensor):
        return vector
    rank = other.local_shards()[0].metadata.placement.rank()
    whole = sharded.ShardMetadata([0], [1], f"rank:{rank}/{vector.device}")
    metadata = sharded.ShardedTensorMetadata([whole], vector.shape, sharded.TensorProperties(vector.dtype))
    shards = [sharded.Shard(vector, whole)]
    return sharded.ShardedTensor._init_from_local_shards_and_global_metadata(shards, metadata, group)


# Triton

_SHARED_MEMORY = "triton.experimental.gluon.language.shared_memory_descriptor"
_REINTERPRET = "triton.experimental.gluon.language.shared_memory_descriptor._reinterpret"
_ENCODE_DESCRIPTOR = "triton.backends.nvidia.driver.make_tensordesc_arg"


def stand_in_arch() -> str | None:
    """The architecture of a driver that was put in place of Triton's own, as tests do. It starts no driver."""
    config = getattr(sys.modules.get("triton.runtime"), "driver", None)  # another thread may be importing it
    driver = getattr(config, "_active", None)
    if driver is None or driver is getattr(config, "_default", driver):
        return None
    target = driver.get_current_target()
    return f"sm_{target.arch}" if target.backend == "cuda" else str(target.arch)


def compile_ahead(kernel: Any, signature: dict[str, str], target: tuple[Any, ...], options: dict[str, Any]) -> bool:
    """Compile for a `target` (backend, architecture, warp size) that need not be here. False if Triton has no way."""
    import triton

    source, gpu_target = _find("triton.compiler.ASTSource"), _find("triton.backends.compiler.GPUTarget")
    return bool(source and gpu_target and triton.compile(source(kernel, signature), gpu_target(*target), options))


@contextlib.contextmanager
def constants_fit_for_hooks() -> Iterator[None]:
    """Around a launch that may compile.

    Triton gives its compile hooks a kernel's constants as JSON, and raises on any that is a record. vLLM sets such a
    hook. In this block those constants go as text.
    """
    import triton

    jit, knobs = sys.modules.get("triton.runtime.jit"), getattr(triton.knobs, "runtime", None)
    stock = getattr(jit, "serialize_specialization_data", None)
    if stock is None or not any(getattr(knobs, hook, None) for hook in ("jit_cache_hook", "jit_post_compile_hook")):
        yield
        return

    def serialize(name: str, signature: Any, constants: dict[Any, Any], *others: Any) -> Any:
        plain = {key: own if isinstance(own, int | float | None) else str(own) for key, own in constants.items()}
        return stock(name, signature, plain, *others)

    vars(jit)["serialize_specialization_data"] = serialize
    try:
        yield
    finally:
        vars(jit)["serialize_specialization_data"] = stock


class DirectLaunch(NamedTuple):
    """`run(grid_x, grid_y, grid_z, get_stream(device), *head, *arguments)` launches a compiled kernel."""

    run: Callable[..., None]
    head: tuple[Any, ...]
    packs: bool  # `run` takes the kernel's arguments as one sequence, without the star
    get_stream: Callable[[int], int]
    device: int
    knobs: Any  # while its `launch_enter_hook` holds a call, a profiler is listening


@functools.cache
def _launcher_of_encoded(binary: Any, driver: Any) -> Any:
    """To the GPU a TMA descriptor is its 128-byte tensor map, its sizes and its strides. Descriptors come first."""
    ranks = [len(layout["block_size"]) for layout in binary.metadata.tensordesc_meta]
    types = [name for rank in ranks for name in ("nvTmaDesc", *["i32"] * rank, *["i64"] * rank)]
    types += [*binary.src.signature.values()][len(ranks) :]
    source = SimpleNamespace(signature=dict(enumerate(types)))
    return driver.launcher_cls(source, binary.metadata._replace(tensordesc_meta=None))


def _only_forwards(launcher: Any) -> bool:
    """Whether this is one of Triton's Python wrappers, with no scratch to allocate and no sanitizer to feed."""
    jobs = "global_scratch_size", "profile_scratch_size", "gsan_enabled"
    is_wrapper = type(launcher).__name__ in ("CudaLauncher", "HIPLauncher")
    return is_wrapper and not any(getattr(launcher, job, False) for job in jobs)


def _unwrapped(launcher: Any, head: tuple[Any, ...]) -> tuple[Callable[..., None], tuple[Any, ...], bool]:
    """The `run`, `head` and `packs` of the C function that `launcher` wraps. The wrapper takes a fifth of a launch.

    Each vendor and release orders that function's arguments differently, so a copy of the wrapper shows us how.
    """
    passed: list[Any] = []
    spy = copy.copy(launcher)
    spy.launch = lambda *arguments: passed.extend(arguments)
    grid_and_stream, argument = [object() for _ in range(4)], object()
    spy(*grid_and_stream, *head, argument)
    grid_start = passed.index(grid_and_stream[0])
    before_grid = passed[:grid_start]
    *inner_head, last = passed[grid_start + len(grid_and_stream) :]
    run = functools.partial(launcher.launch, *before_grid) if before_grid else launcher.launch
    return run, tuple(inner_head), last is not argument


def direct_launch(binary: Any, encoded: bool) -> DirectLaunch | None:
    """How to launch a kernel that Triton has launched before, or None if a name for that is missing.

    With `encoded`, its TMA descriptors are to be passed as `tma_encoders` returns them.
    """
    import triton

    try:
        driver, knobs = triton.runtime.driver.active, triton.knobs.runtime
        knobs.launch_enter_hook  # noqa: B018  (each launch reads it)
        run = _launcher_of_encoded(binary, driver) if encoded else binary.run
        head = binary.function, binary.packed_metadata, None, None, None  # the metadata for hooks, and the two hooks
        packs = False
        if _only_forwards(run):
            run, head, packs = _unwrapped(run, head)
        return DirectLaunch(run, head, packs, driver.get_current_stream, driver.get_current_device(), knobs)
    except (AttributeError, KeyError) as error:
        missing.add(f"{getattr(error, 'name', error)} of Triton's launcher")
        return None


def tma_encoders(binary: Any) -> list[Callable[[Any], list[Any]]]:
    """For each of a kernel's TMA descriptors, the function that turns it into arguments of a direct launch."""
    encode = _find(_ENCODE_DESCRIPTOR)
    unused = [None] * (len(inspect.signature(encode).parameters) - 2)  # Triton 3.8 added a parameter

    def encoder_for(layout: Any) -> Callable[[Any], Any]:
        return lambda descriptor: encode(descriptor, layout, *unused)

    return list(map(encoder_for, binary.metadata.tensordesc_meta))


@functools.cache
def missing_for_gluon() -> list[str]:
    """The names that the Gluon kernels need and the installed Triton lacks. This imports Gluon."""
    if not importlib.util.find_spec("triton"):
        return []
    tma = "triton.experimental.gluon.language.nvidia.hopper.tma"
    paths = [tma, _ENCODE_DESCRIPTOR, "triton.experimental.gluon.nvidia.hopper.TensorDescriptor"]
    if not hasattr(_find(tma), "async_atomic_add"):
        paths += [
            "triton.experimental.gluon.language._core.builtin",
            "triton.experimental.gluon.language._semantic.GluonSemantic._convert_to_ir_values",
            "triton._C.libtriton.gluon_ir.GluonOpBuilder.create_async_tma_reduce",
            "triton._C.libtriton.ir.DESCRIPTOR_REDUCE_KIND",
        ]
    if not hasattr(_find(_SHARED_MEMORY), "reinterpret"):
        paths.append(_REINTERPRET)
    return [path for path in paths if _find(path) is None]


def gluon_reinterpret() -> Any:
    """Gluon's view of shared memory under another shape and layout. It is public from Triton 3.9."""
    return getattr(_find(_SHARED_MEMORY), "reinterpret", None) or _find(_REINTERPRET)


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
