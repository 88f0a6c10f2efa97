"""`GroupedLinear`: TransformerEngine's layer of that name, without FP8."""

import contextlib
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from halfwide.dispatch import backward
from halfwide.dispatch.arguments import as_device, as_integer, check_group, check_kind, check_tensor
from halfwide.dispatch.options import active
from halfwide.grouped import checkpoint, full_precision, main_grad
from halfwide.grouped.api import grouped_mm
from halfwide.grouped.autograd import stack_biases
from halfwide.grouped.problem import MAX_EXPERTS, Operands, Request
from halfwide.grouped.sizes import Sizes, as_sizes
from halfwide.tiling.autocast import autocast_dtype
from halfwide.tiling.operands import HALF_TYPES, check_parameter_dtype

_INIT_STD = 0.023


def _default_device() -> torch.device:
    """TransformerEngine's is the GPU. `with torch.device("meta")` is followed, and a machine may have no GPU."""
    device = torch.get_default_device()
    return torch.device("cuda") if device.type == "cpu" and torch.cuda.is_available() else device


def _share(name: str, features: int, ranks: int) -> int:
    if features % ranks:
        raise ValueError(f"{name} must be a multiple of tp_size, got {features} and {ranks}")
    return features // ranks


def _check_buffer(name: str, buffer: Tensor | None, x: Tensor, columns: int, dtype: torch.dtype) -> None:
    if buffer is None:
        return
    check_tensor(name, buffer)
    given = tuple(buffer.shape), buffer.dtype, buffer.device
    wanted = (x.shape[0], columns), dtype, x.device
    if given != wanted:
        raise ValueError("{} must be {} of {} on {}, got {} of {} on {}; it goes by inp".format(name, *wanted, *given))
    if buffer.requires_grad:
        raise ValueError(f"{name} must not require a gradient; pass {name}.detach()")


def _check_still_whole(used: Tensor, parameter: Tensor | None) -> None:
    """After backward FSDP2 swaps a weight for its shard, a DTensor. Megatron's FSDP waits for `backward_dw`."""
    if used is not parameter and hasattr(parameter, "placements") and not hasattr(used, "__fsdp_param__"):
        raise RuntimeError("FSDP has already reduced this layer's gradients; under it, turn off delay_wgrad_compute")


class GroupedLinear(torch.nn.Module):
    """`num_gemms` linear layers, each applied to its own run of rows. The arguments are TransformerEngine's.

    Args:
        num_gemms: The count of experts, 1 to 4096. Each has a `weight{e}` [out, in] and a `bias{e}` [out].
        in_features, out_features: One expert's sizes, before `parallel_mode` divides them.
        sequence_parallel: Marks a row-parallel layer's biases for Megatron.
        fuse_wgrad_accumulation: Add each weight's gradient straight to its `main_grad`, and not to `.grad`.
        tp_group, tp_size: The tensor-parallel ranks, or just their count. The layer never communicates.
        get_rng_state_tracker, rng_tracker_name: Each weight is initialised inside this tracker's `fork`.
        init_method: Initialises one expert's weight in place. The default is normal(0, 0.023).
        bias: Whether there are biases, which start at zero. It must be False with several ranks.
        return_bias: Return `(output, biases)`, with the biases not added.
        params_dtype, device: Of the parameters. The default device is the GPU, where there is one.
        parallel_mode: "column" divides `out_features` among the ranks, and "row" `in_features`.
        ub_overlap_rs, ub_overlap_ag: Must be False.
        delay_wgrad_compute: Leave the weights' gradients for `backward_dw`.
        single_grouped_weight, single_grouped_bias: One stacked parameter, `weight` or `bias`, for all experts.
        ub_name, save_original_input, name, use_grouped_tensor: Kept as attributes, and change nothing.

    Raises:
        TypeError: An argument is of the wrong kind.
        ValueError: An argument is out of range, or the ranks don't divide the features.
    """

    _version = checkpoint.VERSION
    _compiled_first_microbatch = False  # a compiled call without gradients had `is_first_microbatch`

    def __init__(
        self,
        num_gemms: int,
        in_features: int,
        out_features: int,
        sequence_parallel: bool = False,
        fuse_wgrad_accumulation: bool = False,
        tp_group: Any = None,
        tp_size: int = 1,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        rng_tracker_name: str | None = None,
        init_method: Callable[[Tensor], object] | None = None,
        bias: bool = True,
        return_bias: bool = False,
        params_dtype: torch.dtype | None = None,
        parallel_mode: str | None = None,
        device: torch.device | str | int | None = None,
        ub_overlap_rs: bool = False,
        ub_overlap_ag: bool = False,
        ub_name: str | None = None,
        delay_wgrad_compute: bool = False,
        save_original_input: bool = False,
        single_grouped_weight: bool = False,
        single_grouped_bias: bool = False,
        name: str | None = None,
        use_grouped_tensor: bool | None = None,
    ) -> None:
        super().__init__()
        check_group("tp_group", tp_group)
        check_parameter_dtype("params_dtype", params_dtype)
        check_kind("init_method", init_method, Callable | None, "callable or None")
        check_kind("get_rng_state_tracker", get_rng_state_tracker, Callable | None, "callable or None")
        num_gemms = as_integer("num_gemms", num_gemms, 1)
        in_features = as_integer("in_features", in_features, 0)
        out_features = as_integer("out_features", out_features, 0)
        tp_size = as_integer("tp_size", tp_size, 1) if tp_group is None else torch.distributed.get_world_size(tp_group)
        if num_gemms > MAX_EXPERTS:
            raise ValueError(f"num_gemms must be at most {MAX_EXPERTS}, got {num_gemms}")
        if parallel_mode not in (None, "column", "row"):
            raise ValueError(f'parallel_mode must be None, "column" or "row", got {parallel_mode!r}')
        if ub_overlap_rs or ub_overlap_ag:
            raise ValueError("ub_overlap_rs and ub_overlap_ag must be False: the layer has no communication to overlap")
        if bias and tp_size > 1:
            raise ValueError(f"bias must be False with tp_size={tp_size}: summing the ranks would add it once for each")

        self.num_gemms = num_gemms
        self.params_dtype = params_dtype or torch.get_default_dtype()
        self.in_features = _share("in_features", in_features, tp_size if parallel_mode == "row" else 1)
        self.out_features = _share("out_features", out_features, tp_size if parallel_mode == "column" else 1)
        self.tp_group, self.tp_size, self.parallel_mode = tp_group, tp_size, parallel_mode
        self.sequence_parallel = sequence_parallel and tp_size > 1
        self.use_bias, self.return_bias = bias, return_bias
        self.apply_bias = bias and not return_bias
        self.fuse_wgrad_accumulation = fuse_wgrad_accumulation
        self.delay_wgrad_compute = delay_wgrad_compute
        self.single_grouped_weight = single_grouped_weight
        self.single_grouped_bias = single_grouped_bias and bias
        self.init_method = init_method
        self.get_rng_state_tracker, self.rng_tracker_name = get_rng_state_tracker, rng_tracker_name
        self.name, self.ub_name = name, ub_name
        self.save_original_input = save_original_input
        self.use_grouped_tensor = use_grouped_tensor
        self.wgrad_accumulation_and_reduce_hooks: list[Callable[[], object]] = []
        self._delayed: deque[main_grad.Delayed] = deque()

        device = _default_device() if device is None else as_device(device)
        self._make_parameters(device)
        self.reset_parameters(defer_init=device.type == "meta")

    def _layouts(self) -> Iterator[checkpoint.Layout]:
        yield checkpoint.Layout("weight", (self.out_features, self.in_features), self.single_grouped_weight)
        if self.use_bias:
            yield checkpoint.Layout("bias", (self.out_features,), self.single_grouped_bias)

    def _make_parameters(self, device: torch.device) -> None:
        def empty(*shape: int) -> Tensor:
            return torch.empty(shape, dtype=self.params_dtype, device=device)

        self._names = {kind: [f"{kind}{expert}" for expert in range(self.num_gemms)] for kind in ("weight", "bias")}
        # Expert by expert, then the stacks: an optimizer's state dict knows parameters only by their order.
        for expert in range(self.num_gemms):
            for kind, shape, stacked in self._layouts():
                self.register_parameter(f"{kind}{expert}", None if stacked else torch.nn.Parameter(empty(*shape)))
            if not self.use_bias:
                setattr(self, f"bias{expert}", empty(0))
        for kind, shape, stacked in self._layouts():
            if stacked:
                self.register_parameter(kind, torch.nn.Parameter(empty(self.num_gemms, *shape)))
                self._names[kind] = [kind]

    def _tensors(self, kind: str) -> list[Any]:
        own = self._parameters  # `getattr` on a module takes a microsecond; parametrizations and wrappers need it
        return [own[name] if name in own else getattr(self, name) for name in self._names[kind]]

    def parameter_attributes(self, kind: str) -> dict[str, object]:
        """The attributes that Megatron reads from each parameter of a `kind`, "weight" or "bias", by name."""
        if kind not in ("weight", "bias"):
            raise ValueError(f'kind must be "weight" or "bias", got {kind!r}')
        attributes: dict[str, object] = {"skip_backward_post_hook": True} if self.delay_wgrad_compute else {}
        by_row = self.parallel_mode == "row"
        if kind == "weight" or self.parallel_mode == "column":
            dim = int(by_row) + (self._names[kind] == [kind])
            attributes |= {"tensor_model_parallel": True, "partition_dim": dim, "partition_stride": 1}
        elif by_row:
            attributes["sequence_parallel"] = self.sequence_parallel
        return attributes

    def _mark_parameters(self) -> None:
        """Torch drops a parameter's attributes whenever it makes it anew: in `to_empty`, a deep copy or `assign`."""
        for kind, _, _ in self._layouts():
            attributes = self.parameter_attributes(kind)
            for name in self._names[kind]:
                if (parameter := self._parameters.get(name)) is not None:
                    vars(parameter).update(attributes | vars(parameter))

    def _apply(self, fn: Any, recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self._mark_parameters()
        return self

    def __getstate__(self) -> dict[str, Any]:
        """A copy has no gradients, and so none that are waiting."""
        state: dict[str, Any] = super().__getstate__()
        return state | {"_delayed": deque()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._mark_parameters()

    def _own_random_state(self) -> Any:
        if self.get_rng_state_tracker is None:
            return contextlib.nullcontext()
        return self.get_rng_state_tracker().fork(*([self.rng_tracker_name] if self.rng_tracker_name else []))

    @torch.no_grad()
    def reset_parameters(self, defer_init: bool = False) -> None:
        """Initialise the parameters, first giving memory to any on the meta device. `defer_init` leaves them be."""
        if not defer_init:
            for name, old in list(self.named_parameters(recurse=False)):
                if old.is_meta:
                    new = torch.nn.Parameter(torch.empty_like(old, device=_default_device()), old.requires_grad)
                    vars(new).update(vars(old))
                    self.register_parameter(name, new)
            weights = self._tensors("weight")
            for weight in weights[0] if self.single_grouped_weight else weights:
                with self._own_random_state():
                    weight.normal_(0, _INIT_STD) if self.init_method is None else self.init_method(weight)
            for bias in self._tensors("bias"):
                bias.zero_()
        self._mark_parameters()

    def set_tensor_parallel_group(self, tp_group: Any) -> None:
        """Keep this process group, or None, as `tp_group`. The parameters keep their shapes."""
        check_group("tp_group", tp_group)
        self.tp_group = tp_group

    def forward(
        self,
        inp: Tensor,
        m_splits: Sizes,
        is_first_microbatch: bool | None = None,
        out: Tensor | None = None,
        dgrad_out: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, Tensor | Sequence[Tensor]]:
        """Apply expert e to the next `m_splits[e]` rows of `inp`. Rows left over give zeros.

        Args:
            inp: [..., in], sorted by expert.
            m_splits: Each expert's count of rows, as a list or a tensor. The host never reads one that is on the GPU.
            is_first_microbatch: When True, what `main_grad` holds now is dropped by the next fused backward pass.
            out: [rows, out], to hold the output.
            dgrad_out: [rows, in], to hold the input's gradient.

        Returns:
            [..., out]. With `return_bias`, that and the biases: a list, or with `single_grouped_bias` one tensor.

        Raises:
            TypeError: Outside autocast, `inp` is not of the weights' type.
            ValueError: A shape, a device, or the count or sum of `m_splits` does not fit.
            RuntimeError: A fused or delayed gradient would be lost, as under torch's DDP.
        """
        check_tensor("inp", inp)
        if inp.shape[-1:] != (self.in_features,):
            raise ValueError(f"inp must have shape [..., {self.in_features}], got {tuple(inp.shape)}")
        sizes = as_sizes(m_splits)
        if len(sizes) != self.num_gemms:
            raise ValueError(f"m_splits has {len(sizes)} counts, but the layer has {self.num_gemms} experts")
        x = inp if inp.dim() == 2 else inp.reshape(math.prod(inp.shape[:-1]), self.in_features)
        weights = self._tensors("weight")
        cast_dtype = autocast_dtype(x, weights[0])
        dtype = cast_dtype or weights[0].dtype
        if cast_dtype is None and x.dtype != dtype:
            raise TypeError(f"inp is {x.dtype}, but the weights are {dtype}; cast it, or use torch.autocast")
        _check_buffer("out", out, x, self.out_features, dtype)
        _check_buffer("dgrad_out", dgrad_out, x, self.in_features, dtype)
        bias = None
        if self.apply_bias:
            biases = self._tensors("bias")
            bias = biases[0] if self.single_grouped_bias else stack_biases(biases)

        fused, delayed = self.fuse_wgrad_accumulation, self.delay_wgrad_compute
        if torch.is_grad_enabled() and (fused or delayed or out is not None or dgrad_out is not None):
            result: Tensor = self._record(x, weights, sizes, bias, bool(is_first_microbatch), out, dgrad_out)
        else:
            weight = weights[0] if self.single_grouped_weight else weights
            if dtype in HALF_TYPES:
                result = grouped_mm(x, weight, sizes, bias, out=out)
            else:
                result = full_precision.multiply(Operands(x, out, weight, sizes, bias), Request(active.key))
            if (fused or delayed) and not torch.compiler.is_compiling():
                main_grad.note_unrecorded(weights, fused, delayed, bool(is_first_microbatch))
            elif (fused or delayed) and is_first_microbatch:
                # A graph can't tell whether it runs in a reentrant checkpoint, so it leaves word for the repeated call.
                self._compiled_first_microbatch = True
        if inp.dim() != 2:
            result = result.view(*inp.shape[:-1], self.out_features)
        if not self.return_bias:
            return result
        biases = [bias if bias.dtype == dtype else bias.to(dtype) for bias in self._tensors("bias")]
        return result, biases[0] if self.single_grouped_bias else biases

    @backward.never_compiled
    def _record(
        self, x: Tensor, weights: list[Any], sizes: Sizes, bias: Tensor | None, starts_step: bool, *outs: Tensor | None
    ) -> Any:
        """A call whose weight gradients go around autograd, or that has `outs`, which are `out` and `dgrad_out`."""
        main_grad.check_gradients_arrive(weights, self.fuse_wgrad_accumulation, self.delay_wgrad_compute)
        if backward.current_pass() != backward.NO_PASS:  # a checkpoint repeats a call that has started its step
            starts_step = self._compiled_first_microbatch
        if self._compiled_first_microbatch:
            self._compiled_first_microbatch = False
        queue = self._delayed if self.delay_wgrad_compute else None
        stacked, fused = self.single_grouped_weight, self.fuse_wgrad_accumulation
        out, dgrad_out = outs
        job = main_grad.Job(weights, stacked, active.key, fused, starts_step, queue, out, dgrad_out)
        return main_grad.GroupedGemm.apply(x, bias, sizes, job, *weights)

    def need_backward_dw(self) -> bool:
        """Whether backward leaves the weights' gradients for `backward_dw`."""
        return self.delay_wgrad_compute

    def register_wgrad_accumulation_and_reduce_hooks(self, hook: Callable[[], object]) -> None:
        """Call `hook()` each time `backward_dw` has computed a gradient."""
        check_kind("hook", hook, Callable, "callable")
        self.wgrad_accumulation_and_reduce_hooks.append(hook)

    @backward.never_compiled
    def backward_dw(self) -> None:
        """Compute the oldest delayed weight gradient, then call the hooks. With none waiting, do nothing.

        Raises:
            RuntimeError: That pass's input or gradient has been changed in place, or FSDP2 has resharded the weights.
        """
        if not self._delayed:
            return
        wgrad, versions = oldest = self._delayed.popleft()
        if wgrad is not None:
            if not wgrad.job.fused:
                _check_still_whole(wgrad.job.weights[0], self._parameters.get(self._names["weight"][0]))
            try:
                with torch.no_grad():
                    main_grad.finish(wgrad, versions)
            except torch.OutOfMemoryError:  # nothing was written, so the next call can do it
                self._delayed.appendleft(oldest)
                raise
        for hook in self.wgrad_accumulation_and_reduce_hooks:
            hook()

    def get_extra_state(self) -> Tensor:
        """TransformerEngine keeps its FP8 scales here, and nothing when it has none."""
        return torch.empty(0, dtype=torch.uint8, device="cpu")

    def set_extra_state(self, state: object) -> None:
        """FP8 scales are a pickle, and are of no use here, so they are never opened."""

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, metadata: Any, *rest: Any) -> None:
        *_, error_messages = rest
        saved = {key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)}
        try:
            saved = checkpoint.converted(saved, metadata.get("version") or 1, self._layouts(), self.num_gemms)
        except ValueError as error:
            error_messages.append(f"nothing was loaded into {prefix[:-1] or type(self).__name__}: {error}")
            return
        super()._load_from_state_dict({prefix + name: value for name, value in saved.items()}, prefix, metadata, *rest)
        self._mark_parameters()

    def extra_repr(self) -> str:
        flags = ("return_bias", "fuse_wgrad_accumulation", "delay_wgrad_compute", "single_grouped_weight")
        shape = f"num_gemms={self.num_gemms}, in_features={self.in_features}, out_features={self.out_features}"
        return f"{shape}, bias={self.use_bias}" + "".join(f", {flag}=True" for flag in flags if getattr(self, flag))
