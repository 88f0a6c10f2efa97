"""`DenseTableBatchedEmbeddingBagsCodegen`."""

import torch
from torch import Tensor

from halfwide.integrations.fbgemm import arguments, batches, checkpoint, layout
from halfwide.integrations.fbgemm.enums import PoolingMode, SparseType
from halfwide.integrations.fbgemm.tables import Contents, TableBatched


class DenseTableBatchedEmbeddingBagsCodegen(TableBatched):
    """Tables in one flat parameter, `weights`, which gets a dense gradient."""

    @torch.inference_mode(False)
    def __init__(
        self,
        embedding_specs: list[tuple[int, int]],
        feature_table_map: list[int] | None = None,
        weights_precision: SparseType = SparseType.FP32,
        pooling_mode: PoolingMode = PoolingMode.SUM,
        use_cpu: bool = False,
        output_dtype: SparseType = SparseType.FP32,
        use_mtia: bool = False,
    ) -> None:
        arguments.refuse_if_given("halfwide runs on CPUs and GPUs", use_mtia=use_mtia)
        output = arguments.output_type(output_dtype)
        super().__init__(
            embedding_specs,
            None,
            features=feature_table_map,
            pooling=arguments.pooling_name(pooling_mode),
            dtype=arguments.table_dtype(weights_precision),
            out_dtype=output.as_dtype(),
            bounds="warn",
            device=arguments.device_for(use_cpu),
        )
        self._adopt(feature_table_map, unsaved=("seed",))
        self.embedding_specs, self.pooling_mode, self.use_cpu = embedding_specs, pooling_mode, use_cpu
        self.weights_precision, self.output_dtype = weights_precision, output.as_int()
        self.weights_physical_offsets = layout.starts(self._described.elements)
        self._describe()

    def forward(  # type: ignore[override]
        self,
        indices: Tensor,
        offsets: Tensor,
        per_sample_weights: Tensor | None = None,
        feature_requires_grad: Tensor | None = None,
        batch_size_per_feature_per_rank: list[list[int]] | None = None,
    ) -> Tensor:
        batch_sizes = batch_size_per_feature_per_rank
        if batch_sizes is not None:
            batch_sizes = batches.as_lists(batch_sizes)
        if feature_requires_grad is not None and per_sample_weights is not None:
            per_sample_weights = batches.with_gradient_only_for(
                feature_requires_grad, per_sample_weights, offsets, len(self._feature_widths), batch_sizes
            )
        return super().forward(indices, offsets, per_sample_weights, batch_sizes=batch_sizes)

    def _descriptions(self) -> dict[str, Tensor]:
        return layout.dense_shapes(self._described)

    def _contents(self, saved: dict[str, Tensor], assign: bool) -> Contents:
        shapes = self._descriptions()
        checkpoint.check_shapes(saved, shapes)
        if "weights" in saved:
            checkpoint.check_storage("weights", saved["weights"], self._storage.numel())
        return Contents({name: tensor for name, tensor in saved.items() if name not in shapes})
