"""The two layers of `GroupedMLPSubmodules`. Megatron's token dispatcher does all the communication."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import halfwide as hw
from halfwide.integrations.dependencies import MEGATRON

Init = Callable[[Tensor], object]


def _check_protocol() -> None:
    """Megatron has a default for each attribute that it reads from a parameter, and so misses a renamed one silently.

    It publishes the names of those for tensor parallelism. For the rest, only the version can be checked.
    """
    MEGATRON.read(MEGATRON.find("transformer.moe.experts", "TEGroupedMLP"), "backward_dw")
    for name in ("tensor_model_parallel", "partition_dim"):
        if name not in MEGATRON.find("tensor_parallel.layers", "_MODEL_PARALLEL_ATTRIBUTE_DEFAULTS"):
            raise MEGATRON.changed(f"its parameters have no attribute {name}")
    if str(MEGATRON.installed()).partition("+")[0] not in MEGATRON.tried:
        risk = "halfwide can't check that this megatron-core still reads allreduce and main_grad from expert weights"
        warnings.warn(f"{risk}; compare a few steps with its own experts {MEGATRON.versions()}", stacklevel=1)


def _check_supported(config: Any) -> None:
    for name in ("fp8", "fp4", "quant_recipe", "use_transformer_engine_op_fuser"):
        if value := MEGATRON.read(config, name):
            raise ValueError(f"halfwide's expert layers can't run with {name}={value!r}")
    if getattr(config, "expert_gtp_weight_remat_size", 1) > 1:  # new in 0.19
        raise ValueError("halfwide's expert layers can't run with expert_gtp_weight_remat_size above 1")


def _device(config: Any) -> str | None:
    if MEGATRON.read(config, "use_cpu_initialization"):
        return "cpu"
    return "meta" if MEGATRON.read(config, "init_model_with_meta_device") else None


def _leave_unset(weight: Tensor) -> None:
    pass


def _init_shard(init: Init, axis: int, rank: int, ranks: int, weight: Tensor) -> None:
    """Ranks share the CPU's seed. Each keeps its part of one whole weight, or all would get the same part."""
    if ranks == 1 or not weight.is_cpu:
        init(weight)
        return
    whole = weight.new_empty([size * ranks if dim == axis else size for dim, size in enumerate(weight.shape)])
    init(whole)
    weight.copy_(whole.chunk(ranks, axis)[rank])


class _ExpertLinear(hw.nn.GroupedLinear):
    """`hw.nn.GroupedLinear`, with the arguments that Megatron gives an expert layer, and its sharded checkpoints."""

    # Megatron's FSDP reads these two from a layer whose class it doesn't know.
    tensor_model_parallel = True
    partition_dim: int

    def __init__(
        self,
        num_local_experts: int,
        input_size: int,
        output_size: int,
        *,
        num_virtual_experts: int = 0,
        config: Any,
        init_method: Init,
        bias: bool,
        skip_bias_add: bool,
        is_expert: bool = True,
        tp_comm_buffer_name: str | None = None,
        pg_collection: Any = None,
        name: str | None = None,
        **unknown: Any,
    ) -> None:
        """Megatron's `TEGroupedMLP` calls this.

        Args:
            num_local_experts: The experts on this rank.
            input_size: Each expert's inputs, before tensor parallelism divides them.
            output_size: Each expert's outputs, likewise.
            num_virtual_experts: Must be 0.
            config: Megatron's `TransformerConfig`.
            init_method: Fills a weight in place.
            bias: Whether each expert has a bias.
            skip_bias_add: Return the bias from `forward`, and do not add it.
            is_expert: Must be True.
            tp_comm_buffer_name: Passed on as `ub_name`.
            pg_collection: Megatron's process groups. By default, its global ones.
            name: The layer's name.

        Raises:
            ValueError: The config asks for what only TransformerEngine does, such as FP8.
            HostChangedError: Megatron passes an unknown argument, or lacks something that the layer uses.
        """
        if unknown:
            raise MEGATRON.changed(f"an expert layer is also given {', '.join(unknown)}")
        if not is_expert:
            raise ValueError(f"{type(self).__name__} is for experts only, got is_expert=False")
        if num_virtual_experts:
            raise ValueError("halfwide's expert layers can't run with moe_virtual_expert_load_balance; turn it off")
        _check_protocol()
        _check_supported(config)
        if pg_collection is None:
            pg_collection = MEGATRON.find("process_groups_config", "ProcessGroupCollection").use_mpu_process_groups()
        self.config = config
        self._pg_collection = pg_collection
        self._rank = MEGATRON.find("utils", "get_pg_rank")
        self._size = MEGATRON.find("utils", "get_pg_size")
        tp_group = MEGATRON.read(pg_collection, "expt_tp")
        tp_size = self._size(tp_group)

        init: Init = _leave_unset
        if MEGATRON.read(config, "perform_initialization"):
            init = functools.partial(_init_shard, init_method, self.partition_dim, self._rank(tp_group), tp_size)
        device = _device(config)
        tracker = MEGATRON.find("tensor_parallel.random", "get_cuda_rng_tracker")
        delays = ("delay_wgrad_compute", "overlap_dispatch_backward_with_experts_wgrad")
        super().__init__(
            num_local_experts,
            input_size,
            output_size,
            sequence_parallel=MEGATRON.read(config, "sequence_parallel"),
            fuse_wgrad_accumulation=MEGATRON.read(config, "gradient_accumulation_fusion"),
            tp_size=tp_size,
            get_rng_state_tracker=tracker if device != "cpu" and tracker().is_initialized() else None,
            rng_tracker_name=MEGATRON.find("tensor_parallel.random", "get_expert_parallel_rng_tracker_name")(),
            init_method=init,
            bias=bias,
            return_bias=bias and skip_bias_add,
            params_dtype=MEGATRON.read(config, "params_dtype"),
            parallel_mode="row" if self.partition_dim else "column",
            device=device,
            ub_name=tp_comm_buffer_name,
            delay_wgrad_compute=any(MEGATRON.read(config, name) for name in delays),
            single_grouped_weight=MEGATRON.read(config, "moe_single_grouped_weight"),
            single_grouped_bias=MEGATRON.read(config, "moe_single_grouped_bias"),
            name=name,
        )

    def parameter_attributes(self, kind: str) -> dict[str, object]:
        """`allreduce` is False where gradients are reduced over the experts' own data-parallel group."""
        size = functools.partial(MEGATRON.read, self.config)
        own_tp = size("expert_tensor_parallel_size") != size("tensor_model_parallel_size")
        dense_gtp = getattr(self.config, "gtp_weight_remat_size", 1) > 1  # the experts' own is refused
        own_groups = own_tp or dense_gtp or size("expert_model_parallel_size") > 1
        return super().parameter_attributes(kind) | {"allreduce": not own_groups}

    def forward(  # type: ignore[override]
        self, x: Tensor, tokens_per_expert: Sequence[int] | Tensor, *more: Any, **unknown: Any
    ) -> tuple[Tensor, Tensor | Sequence[Tensor] | None]:
        """Apply each expert to its own run of rows.

        Args:
            x: [rows, this rank's inputs], sorted by expert.
            tokens_per_expert: [num_local_experts], the rows of each.

        Returns:
            The output, [rows, this rank's outputs], and the bias if it was not added, or else None.

        Raises:
            HostChangedError: Megatron passes any further argument.
        """
        if more or unknown:
            extra = ", ".join(unknown) or "a third argument"
            raise MEGATRON.changed(f"an expert layer's forward is also given {extra}")
        # No microbatch overwrites: Megatron zeroes its buffers itself, and a layer may be used twice in a step.
        result = super().forward(x, tokens_per_expert)
        return result if isinstance(result, tuple) else (result, None)

    def operand(self, kind: str) -> Any:
        """The "weight" or the "bias" as `hw.grouped_mlp` takes it: a stack, a list, or None for no bias."""
        if kind == "bias" and not self.use_bias:
            return None
        tensors = self._tensors(kind)
        is_stacked = self.single_grouped_weight if kind == "weight" else self.single_grouped_bias
        return tensors[0] if is_stacked else tensors

    def adds_to_main_grad(self) -> bool:
        """Whether a backward pass would write any weight's `main_grad`."""
        return self.fuse_wgrad_accumulation and any(weight.requires_grad for weight in self._tensors("weight"))

    def _of_each_expert(self, kind: str) -> Sequence[Tensor]:
        """The parameters themselves, since Megatron's optimizers find their shards by identity."""
        if (stacked := getattr(self, kind, None)) is not None:
            return torch.unbind(stacked.detach())
        return [getattr(self, f"{kind}{expert}") for expert in range(self.num_gemms)]

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: Sequence[tuple[int, int, int]] = (), metadata: Any = None
    ) -> dict[str, Any]:
        """Shards under the keys of Megatron's own expert layers, so that either loads the other's checkpoints.

        Args:
            prefix: The start of each key.
            sharded_offsets: (axis, index, count) for each axis that outer modules have already sharded.
            metadata: Megatron's options. With `singleton_local_shards`, each expert has keys of its own.

        Returns:
            For each expert on this rank, Megatron's sharded weight, bias and extra state.
        """
        shard = MEGATRON.find("transformer.utils", "make_sharded_tensors_for_checkpoint")
        MEGATRON.check_takes(shard, "tp_group", "dp_cp_group")
        ep_group = MEGATRON.read(self._pg_collection, "ep")
        tp_group = MEGATRON.read(self._pg_collection, "expt_tp")
        dp_group = MEGATRON.read(self._pg_collection, "expt_dp")
        first = self._rank(ep_group) * self.num_gemms
        total = self._size(ep_group) * self.num_gemms
        axes = {"weight": 1} if self.partition_dim else {"weight": 0, "bias": 0}
        tensors = {kind: self._of_each_expert(kind) for kind in (("weight", "bias") if self.use_bias else ("weight",))}

        result: dict[str, Any] = {}
        for expert in range(self.num_gemms):
            if (metadata or {}).get("singleton_local_shards"):
                key, offsets = f"{first + expert}.{prefix}", tuple(sharded_offsets)
            else:
                key, offsets = prefix, (*sharded_offsets, (len(sharded_offsets), first + expert, total))
            state = {kind: each[expert] for kind, each in tensors.items()} | {"_extra_state": self.get_extra_state()}
            shards = shard(state, key, axes, offsets, tp_group=tp_group, dp_cp_group=dp_group)
            result |= {f"{prefix}{kind}{expert}": shards[key + kind] for kind in tensors}
            result[f"{prefix}_extra_state{expert or ''}"] = shards[f"{key}_extra_state"]
        return result


class ColumnParallelGroupedLinear(_ExpertLinear):
    """`linear_fc1`: expert tensor parallelism divides its outputs."""

    partition_dim = 0


class RowParallelGroupedLinear(_ExpertLinear):
    """`linear_fc2`: expert tensor parallelism divides its inputs."""

    partition_dim = 1
