"""`SplitTableBatchedEmbeddingBagsCodegen`."""

import struct
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

import halfwide as hw
from halfwide.integrations.fbgemm import arguments, batches, checkpoint, layout, placed
from halfwide.integrations.fbgemm.cached import CachedTables
from halfwide.integrations.fbgemm.enums import (
    BoundsCheckMode,
    CacheAlgorithm,
    ComputeDevice,
    EmbeddingLocation,
    EmbOptimType,
    PoolingMode,
    SparseType,
    WeightDecayMode,
)
from halfwide.integrations.fbgemm.tables import Contents

_CHANGEABLE = ("lr", "eps", "beta1", "beta2", "weight_decay", "lower_bound")


class SplitTableBatchedEmbeddingBagsCodegen(CachedTables):
    """Tables that an optimizer updates inside the backward pass.

    The arguments are FBGEMM's, in its order and with its defaults, but for the last three. docs/fbgemm.md goes through
    them. Those that only pick one of FBGEMM's kernels, allocators or reporters are accepted and have no effect.

    Args:
        embedding_specs: (rows, width, EmbeddingLocation, ComputeDevice) of each table.
        feature_table_map: The table of each feature, where some share one.
        weights_precision: The tables' type: FP32, FP16, BF16 or NFP8.
        optimizer: The fused optimizer. With NONE, the tables are a parameter that gets a sparse gradient.
        optimizer_state_dtypes: FP32 or BF16 for "momentum1" and for "momentum2", under any optimizer.
        initial_accumulator_value: What the momentum of either Adagrad starts from.
        accumulate, max_accumulated: As for `hw.nn.EmbeddingBags`: gradients wait for `step`.

    Raises:
        NotImplementedError: An argument asks for something of FBGEMM's that halfwide lacks.
        TypeError: An enum or a record is of another kind.
        ValueError: A size or a location is invalid, or the GPU is missing or has no room for the cache.
    """

    zeroed_buffers = ("_faults_before_call",)
    _faults_before_call: Tensor

    @torch.inference_mode(False)
    def __init__(
        self,
        embedding_specs: list[tuple[int, int, EmbeddingLocation, ComputeDevice]],
        feature_table_map: list[int] | None = None,
        cache_algorithm: CacheAlgorithm = CacheAlgorithm.LRU,
        cache_load_factor: float = 0.2,
        cache_sets: int = 0,
        cache_reserved_memory: float = 0.0,
        cache_precision: SparseType | None = None,
        weights_precision: SparseType = SparseType.FP32,
        output_dtype: SparseType = SparseType.FP32,
        enforce_hbm: bool = False,
        optimizer: EmbOptimType = EmbOptimType.EXACT_SGD,
        record_cache_metrics: object = None,
        gather_uvm_cache_stats: bool | None = False,
        stochastic_rounding: bool = True,
        gradient_clipping: bool = False,
        max_gradient: float = 1.0,
        max_norm: float = 0.0,
        learning_rate: float = 0.01,
        eps: float = 1e-8,
        momentum: float = 0.9,
        weight_decay: float = 0.0,
        weight_decay_mode: WeightDecayMode = WeightDecayMode.NONE,
        ar_alpha: float = 0.0,
        ema_beta: float = 0.99,
        min_shrinkage: float = 0.1,
        eta: float = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        ensemble_mode: object = None,
        emainplace_mode: object = None,
        counter_based_regularization: object = None,
        cowclip_regularization: object = None,
        pooling_mode: PoolingMode = PoolingMode.SUM,
        device: str | int | torch.device | None = None,
        bounds_check_mode: BoundsCheckMode = BoundsCheckMode.WARNING,
        uvm_non_rowwise_momentum: bool = False,
        use_experimental_tbe: bool = False,
        prefetch_pipeline: bool = False,
        stats_reporter_config: object = None,
        table_names: list[str] | None = None,
        optimizer_state_dtypes: dict[str, SparseType] | None = None,
        multipass_prefetch_config: object = None,
        global_weight_decay: object = None,
        uvm_host_mapped: bool = False,
        extra_optimizer_config: object = None,
        tbe_input_multiplexer_config: object = None,
        embedding_table_index_type: torch.dtype = torch.int64,
        embedding_table_offset_type: torch.dtype = torch.int64,
        embedding_shard_info: list[tuple[int, int, int, int]] | None = None,
        enable_raw_embedding_streaming: bool = False,
        res_params: object = None,
        is_qr_tbe: bool = False,
        preallocated_host_buffers: dict[str, Tensor] | None = None,
        *,
        initial_accumulator_value: float = 0.0,
        accumulate: bool = False,
        max_accumulated: int = 256,
    ) -> None:
        # `ensemble_mode`, `emainplace_mode` and `global_weight_decay` act only under an optimizer or a decay mode that
        # is refused below.
        arguments.refuse_if_given(
            "no optimizer here has that update rule",
            counter_based_regularization=counter_based_regularization,
            cowclip_regularization=cowclip_regularization,
        )
        arguments.refuse_if_given(
            "it belongs to ROWWISE_RMSPROP_AR. If you meant eta or a later argument, pass that by name",
            ar_alpha=ar_alpha != 0.0,
            ema_beta=ema_beta != 0.99,
            min_shrinkage=min_shrinkage != 0.1,
        )
        arguments.refuse_if_given(
            "halfwide streams out neither inputs nor rows",
            tbe_input_multiplexer_config=tbe_input_multiplexer_config,
            enable_raw_embedding_streaming=enable_raw_embedding_streaming,
        )
        arguments.refuse_if_given("halfwide has no quotient-remainder tables", is_qr_tbe=is_qr_tbe)
        arguments.refuse_if_given(
            "use device='meta', then load_state_dict(..., assign=True)",
            preallocated_host_buffers=preallocated_host_buffers,
        )
        arguments.check_optimizer_extras(extra_optimizer_config)
        arguments.check_index_type("embedding_table_index_type", embedding_table_index_type)
        arguments.check_index_type("embedding_table_offset_type", embedding_table_offset_type)
        algorithm = arguments.member_of(CacheAlgorithm, cache_algorithm, "cache_algorithm").name.lower()
        locations = arguments.locations_of(embedding_specs)
        metrics = arguments.cache_metrics(record_cache_metrics)
        bounds = arguments.bounds_mode(bounds_check_mode)
        settings = arguments.OptimizerArgs(
            stochastic_rounding=stochastic_rounding,
            gradient_clipping=gradient_clipping,
            max_gradient=max_gradient,
            max_norm=max_norm,
            eps=eps,
            beta1=beta1,
            beta2=beta2,
            weight_decay=weight_decay,
            weight_decay_mode=arguments.decay_mode(weight_decay_mode).value,
            eta=eta,
            momentum=momentum,
        )
        fused = arguments.fused_optimizer(optimizer, learning_rate, settings, initial_accumulator_value)
        tables = [(rows, width) for rows, width, _, _ in embedding_specs]
        dtype = arguments.table_dtype(weights_precision)
        use_cpu = locations.home is EmbeddingLocation.HOST
        momenta = placed.momenta_of(fused)
        state_dtypes = arguments.state_dtypes(optimizer_state_dtypes, momenta)
        device = arguments.device_for(use_cpu, device)
        placed.check(locations, momenta, fused is not None, uvm_non_rowwise_momentum)
        cache = None
        if EmbeddingLocation.MANAGED_CACHING in locations.by_table:
            taken = placed.bytes_at_home(tables, locations, momenta, state_dtypes | {"weights": dtype})
            room = None if cache_sets > 0 else arguments.room_for_cache(device, cache_reserved_memory, taken)
            line_type = arguments.cache_type(cache_precision, dtype)
            cache = arguments.cache_of(algorithm, cache_load_factor, cache_sets, line_type, room)
        self.storage_names = self.storage_names._replace(**placed.storage_names(locations, momenta))
        super().__init__(
            tables,
            fused,
            feature_table_map,
            weights_precision,
            pooling_mode,
            output_dtype,
            state_dtype=(state_dtypes["momentum1"], state_dtypes["momentum2"]),
            bounds=arguments.BOUNDS_NAMES[bounds.name],
            stochastic_rounding=stochastic_rounding,
            max_gradient=max_gradient if gradient_clipping else None,
            accumulate=accumulate,
            max_accumulated=max_accumulated,
            sparse=fused is None,
            device=device,
            locations=locations.names,
            cache=cache,
        )
        self._adopt_placements(locations, momenta)
        self._adopt_cache(cache, gather_uvm_cache_stats, metrics)
        if fused is None:
            self.register_parameter(checkpoint.ANCHOR, nn.Parameter(self.learning_rate.new_zeros(0)))
        self.register_buffer("_faults_before_call", torch.zeros_like(self.faults), persistent=False)
        self._counts_faults = bounds is BoundsCheckMode.WARNING
        self._fused = fused
        self._optimizer_type = optimizer
        self._optimizer_args = settings

        # FBGEMM's attributes, for callers to read.
        self.embedding_specs = embedding_specs
        self.table_names = table_names
        self.weight_decay_mode = weight_decay_mode
        self.stochastic_rounding = stochastic_rounding
        self.cache_algorithm = cache_algorithm
        self.prefetch_pipeline = prefetch_pipeline
        self.multipass_prefetch_config = multipass_prefetch_config
        self.uvm_host_mapped = uvm_host_mapped
        self.bounds_check_mode_int = bounds.value
        self.use_cpu = use_cpu
        self._describe()

    def forward(  # type: ignore[override]
        self,
        indices: Tensor,
        offsets: Tensor,
        per_sample_weights: Tensor | None = None,
        feature_requires_grad: Tensor | None = None,
        batch_size_per_feature_per_rank: list[list[int]] | None = None,
        total_unique_indices: int | None = None,
        hash_zch_identities: Tensor | None = None,
        hash_zch_runtime_meta: Tensor | None = None,
        vbe_output: Tensor | None = None,
        vbe_output_offsets: Tensor | None = None,
    ) -> Tensor:
        """Look up and pool a batch of bags. The backward pass updates the rows.

        Args:
            indices: [lookups], int32 or int64: the rows of all bags, feature by feature.
            offsets: [bags + 1]: where each bag starts in `indices`, and then the end.
            per_sample_weights: [lookups]: a factor for each row.
            feature_requires_grad: [features]: zero for a feature whose `per_sample_weights` need no gradient.
            batch_size_per_feature_per_rank: [features][ranks], for a batch whose size varies.
            total_unique_indices: At least the number of distinct rows. It shortens a sparse gradient.
            hash_zch_identities: Unused: it only feeds raw embedding streaming, which is off.
            hash_zch_runtime_meta: Unused, likewise.
            vbe_output: A flat buffer for the result, with varying batch sizes.
            vbe_output_offsets: [ranks, features]: where each block starts in `vbe_output`.

        Returns:
            [batch, total_D], or [lookups, width] without pooling. With varying batch sizes it is flat: by rank,
            feature and sample. With `vbe_output`, it is that buffer.
        """
        if (batch_sizes := batch_size_per_feature_per_rank) is not None:
            batch_sizes = batches.as_lists(batch_sizes)
        if feature_requires_grad is not None and per_sample_weights is not None:
            per_sample_weights = batches.with_gradient_only_for(
                feature_requires_grad, per_sample_weights, offsets, len(self._feature_widths), batch_sizes
            )
        if self._counts_faults:
            self._faults_before_call.copy_(self.faults)
        output = super().forward(
            indices, offsets, per_sample_weights, batch_sizes=batch_sizes, unique_rows=total_unique_indices
        )
        if vbe_output is None and vbe_output_offsets is None:
            return output
        return batches.write_blocks(output, vbe_output, vbe_output_offsets, batch_sizes, self._feature_widths)

    @property
    def bounds_check_warning(self) -> Tensor:
        """How many bad indices and offsets the latest call had. Only WARNING counts them."""
        return (self.faults - self._faults_before_call).view(1) if self._counts_faults else self.faults.new_zeros(1)

    def reset_parameters(self) -> None:
        """The weights start at zero, and the optimizer afresh."""
        self.reset_cache_states()
        for name, store in self._stores().items():
            if name in (self.storage_names.weights, self.storage_names.host_weights):
                store.detach().zero_()
        self.reset_optimizer()

    # The optimizer

    @property  # type: ignore[misc]
    def optimizer(self) -> EmbOptimType:  # type: ignore[override]
        """The enum that was given, as in FBGEMM, and not the record that `hw.nn.EmbeddingBags` shows."""
        return self._optimizer_type

    @property
    def optimizer_args(self) -> arguments.OptimizerArgs:
        """Read-only: `update_hyper_parameters` changes them."""
        return self._optimizer_args

    @property
    def iter(self) -> Tensor:
        """The number of updates so far, as a writable view."""
        return self.steps.view(1)

    def _need_optimizer(self, method: str) -> None:
        if self._fused is None:
            raise NotImplementedError(f"{method} needs a fused optimizer, and this module's is EmbOptimType.NONE")

    def split_optimizer_states(self) -> list[list[Tensor]]:
        """For each table, views of momentum1 and momentum2 as present. SGD gives an empty list."""
        self._need_optimizer("split_optimizer_states")
        return [states for states in self.table_states() if states]

    def get_optimizer_state(self) -> list[dict[str, Tensor]]:
        """The same views, under the names that `torch.optim` gives them."""
        self._need_optimizer("get_optimizer_state")
        if isinstance(self._fused, hw.optim.LARS):
            raise NotImplementedError("get_optimizer_state has no name for LARS's state; use split_optimizer_states")
        names = ("exp_avg", "exp_avg_sq") if "momentum2" in self._placements else ("sum",)
        return [dict(zip(names, states, strict=True)) for states in self.split_optimizer_states()]

    def set_learning_rate(self, lr: float | Tensor) -> None:
        """Set the rate from a number or a tensor of one element. It holds from the next forward pass."""
        self._need_optimizer("set_learning_rate")
        super().set_learning_rate(lr)

    def get_learning_rate(self) -> float:
        """The FP32 value that updates use. This waits for a GPU only if the rate was set from a tensor there."""
        return float(struct.unpack("f", struct.pack("f", self.current_learning_rate()))[0])

    def update_hyper_parameters(self, params_dict: dict[str, float]) -> None:
        """Change some of the optimizer's settings.

        Args:
            params_dict: New values for any of "lr", "eps", "beta1", "beta2", "weight_decay" and "lower_bound".

        Raises:
            NotImplementedError: There is another key, or no fused optimizer.
        """
        self._need_optimizer("update_hyper_parameters")
        if unknown := [name for name in params_dict if name not in _CHANGEABLE]:
            raise NotImplementedError(f"changing {unknown[0]!r} is not implemented; the keys are {_CHANGEABLE}")
        # `lower_bound` belongs to the global weight decay, which is never active.
        changes: dict[str, Any] = {name: params_dict[name] for name in params_dict.keys() - {"lr", "lower_bound"}}
        settings = self._optimizer_args._replace(**changes)
        initial = getattr(self._fused, "initial_accumulator_value", 0.0)
        fused = arguments.fused_optimizer(self._optimizer_type, self.get_learning_rate(), settings, initial)
        if "lr" in params_dict:
            self.set_learning_rate(params_dict["lr"])
        self.change_settings(fused)
        self._fused = fused
        self._optimizer_args = settings

    def set_optimizer_step(self, step: int) -> None:
        """Set the count of updates so far, on which the bias correction of Adam and LAMB depends."""
        self._need_optimizer("set_optimizer_step")
        if step < 0:
            raise ValueError(f"step can't be negative, got {step}")
        self.steps.fill_(step)

    def reset_embedding_weight_momentum(
        self, pruned_indices: Tensor, pruned_indices_offsets: Tensor, logical_table_ids: Tensor, buffer_ids: Tensor
    ) -> None:
        """Zero some rows, and start their momentum afresh. As in FBGEMM, only under rowwise Adagrad.

        TorchRec calls it to give rows to new ids. It waits for the device. The tensors are flat, int32 or int64.

        Args:
            pruned_indices: The rows, span after span.
            pruned_indices_offsets: [spans + 1]: where each span starts, and then the end.
            logical_table_ids: [resets]: the feature in whose table each reset's rows lie.
            buffer_ids: [resets]: the span that holds each reset's rows.

        Raises:
            IndexError: A feature, a span or a row does not exist. Nothing is changed then.
            NotImplementedError: There is no fused optimizer.
        """
        self._need_optimizer("reset_embedding_weight_momentum")
        given = pruned_indices, pruned_indices_offsets, logical_table_ids, buffer_ids
        pruned = arguments.pruned_rows(self._described, *given)
        # Under every optimizer, TorchRec goes on to write these rows through views of its own. Taking views here makes
        # the next call see that.
        tables = self.table_weights()
        for table, rows in pruned:
            self.drop_waiting_rows(table, rows)  # that gradient is of the ids that had these rows before
        if isinstance(self._fused, hw.optim.RowwiseAdagrad):
            states = self.table_states()
            for table, rows in pruned:
                (momentum,) = states[table]
                tables[table][rows.to(tables[table].device)] = tables[table].new_zeros(())
                momentum[rows.to(momentum.device)] = self._fused.initial_accumulator_value

    # Checkpoints

    def _descriptions(self) -> dict[str, Tensor]:
        described = layout.split_shapes(self._described) | {"bounds_check_warning": self.bounds_check_warning}
        described |= super()._descriptions()
        return described if self._fused is None else described | {"iter": self.iter}

    def _contents(self, saved: dict[str, Tensor], assign: bool) -> Contents:
        checkpoint.check_shapes(saved, layout.split_shapes(self._described))
        used = {*self._descriptions(), *checkpoint.CACHE_KEYS, *checkpoint.STREAMING_KEYS} - {"iter"}
        storage = super()._contents(saved, assign)
        tensors = {name: tensor for name, tensor in saved.items() if name not in used} | storage.tensors
        if self._fused is not None and "seed" not in saved:  # FBGEMM rounds with torch's generator, and saves no seed
            tensors["seed"] = self.seed
        return storage._replace(tensors=tensors)

    def on_loaded(self, buffers: Mapping[str, Any]) -> None:
        """Take the count of steps from FBGEMM's `iter`."""
        if self._fused is not None and (count := buffers.get("iter")) is not None and not count.is_meta:
            self.steps.copy_(count.reshape(()))
        self._describe()

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        self._buffers["bounds_check_warning"] = self.bounds_check_warning
        if self._fused is not None:
            self._buffers["iter"] = self.iter
        super()._save_to_state_dict(destination, prefix, keep_vars)
