"""The two layers of `GroupedMLPSubmodules`. Megatron's token dispatcher does all the communication."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import halfwide as hw
from halfwide.integrations.hosts import MEGATRON

Init = Callable[[Tensor], object]

# What Megatron looks for on a layer and its parameters, and where. It has a default for most of these, so under a new
# name it would reduce or save them as those of a dense layer.
_HOOKS = {
    "distributed.distributed_data_parallel": (
        *("allreduce", "main_grad", "grad_added_to_main_grad", "zero_out_wgrad"),
        *("skip_backward_post_hook", "register_wgrad_accumulation_and_reduce_hooks"),
    ),
    "tensor_parallel.layers": ("tensor_model_parallel", "partition_dim"),
    "transformer.moe.experts": ("backward_dw", "singleton_local_shards"),
    "transformer.utils": ("sharded_state_dict",),
}


def _check_hooks() -> None:
    for path, names in _HOOKS.items():
        MEGATRON.check_uses(MEGATRON.module(path), *names)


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
        if unknown:
            raise MEGATRON.changed(f"an expert layer is also given {', '.join(unknown)}")
        if not is_expert:
            raise ValueError(f"{type(self).__name__} is for experts only, got is_expert=False")
        if num_virtual_experts:
            raise ValueError("halfwide's expert layers can't run with moe_virtual_expert_load_balance; turn it off")
        _check_hooks()
        _check_supported(config)
        if pg_collection is None:
            pg_collection = MEGATRON.find("process_groups_config", "ProcessGroupCollection").use_mpu_process_groups()
        self.config, self._pg_collection = config, pg_collection
        self._rank, self._size = MEGATRON.find("utils", "get_pg_rank"), MEGATRON.find("utils", "get_pg_size")
        tp_group = MEGATRON.read(pg_collection, "expt_tp")

        init: Init = _leave_unset
        if MEGATRON.read(config, "perform_initialization"):
            place = self.partition_dim, self._rank(tp_group), self._size(tp_group)
            init = functools.partial(_init_shard, init_method, *place)
        device, tracker = _device(config), MEGATRON.find("tensor_parallel.random", "get_cuda_rng_tracker")
        delays = ("delay_wgrad_compute", "overlap_dispatch_backward_with_experts_wgrad")
        super().__init__(
            num_local_experts,
            input_size,
            output_size,
            sequence_parallel=MEGATRON.read(config, "sequence_parallel"),
            fuse_wgrad_accumulation=MEGATRON.read(config, "gradient_accumulation_fusion"),
            tp_size=self._size(tp_group),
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
    ) -> tuple[Tensor, Any]:
        if more or unknown:
            extra = ", ".join(unknown) or "a third argument"
            raise MEGATRON.changed(f"an expert layer's forward is also given {extra}")
        # No microbatch overwrites: Megatron zeroes its buffers itself, and a layer may be used twice in a step.
        result = super().forward(x, tokens_per_expert)
        return result if isinstance(result, tuple) else (result, None)

    def _of_each_expert(self, kind: str) -> Sequence[Tensor]:
        """The parameters themselves, since Megatron's optimizers find their shards by identity."""
        stacked = getattr(self, kind, None)
        if stacked is not None:
            return torch.unbind(stacked.detach())
        return [getattr(self, f"{kind}{expert}") for expert in range(self.num_gemms)]

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: Sequence[tuple[int, int, int]] = (), metadata: Any = None
    ) -> dict[str, Any]:
        """Shards under the keys of Megatron's own expert layers, so that either loads the other's checkpoints."""
        shard = MEGATRON.find("transformer.utils", "make_sharded_tensors_for_checkpoint")
        MEGATRON.check_takes(shard, "tp_group", "dp_cp_group")
        ep_group, tp_group, dp_group = (
            MEGATRON.read(self._pg_collection, name) for name in ("ep", "expt_tp", "expt_dp")
        )
        first, total = self._rank(ep_group) * self.num_gemms, self._size(ep_group) * self.num_gemms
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
