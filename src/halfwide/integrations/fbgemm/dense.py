"""`DenseTableBatchedEmbeddingBagsCodegen`."""

import torch
from torch import Tensor

from halfwide.integrations.fbgemm import arguments, batches, checkpoint, layout
from halfwide.integrations.fbgemm.enums import PoolingMode, SparseType
from halfwide.integrations.fbgemm.tables import Contents, TableBatched


class DenseTableBatchedEmbeddingBagsCodegen(TableBatched):
    """Tables in one flat parameter, `weights`, which gets a dense gradient. The arguments are FBGEMM's.

    Args:
        embedding_specs: (rows, width) of each table.
        feature_table_map: The table of each feature, where some share one.
        weights_precision: The tables' type: FP32, FP16 or BF16.
        pooling_mode: How a bag's rows are combined.
        use_cpu: Keep the tables on the CPU, and not on the current GPU.
        output_dtype: FP32, FP16 or BF16.
        use_mtia: Must be False.

    Raises:
        NotImplementedError: An argument asks for something of FBGEMM's that halfwide lacks.
        TypeError: An enum is of another kind.
        ValueError: A table's size is invalid, or there is no GPU and `use_cpu` is False.
    """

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
        options = {"bounds": "warn", "device": arguments.device_for(use_cpu)}
        super().__init__(
            embedding_specs, None, feature_table_map, weights_precision, pooling_mode, output_dtype, **options
        )
        self.embedding_specs = embedding_specs
        self.use_cpu = use_cpu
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
        """Look up and pool a batch of bags.

        Args:
            indices: [lookups], int32 or int64: the rows of all bags, feature by feature.
            offsets: [bags + 1]: where each bag starts in `indices`, and then the end.
            per_sample_weights: [lookups]: a factor for each row.
            feature_requires_grad: [features]: zero for a feature whose `per_sample_weights` need no gradient.
            batch_size_per_feature_per_rank: [features][ranks], for a batch whose size varies.

        Returns:
            [batch, total_D], or [lookups, width] without pooling. With varying batch sizes it is flat: by rank,
            feature and sample.
        """
        if (batch_sizes := batch_size_per_feature_per_rank) is not None:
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
