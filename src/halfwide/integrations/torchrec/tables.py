"""The FBGEMM adapter's two classes, as TorchRec needs them."""

import functools
import inspect
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from halfwide import _compat
from halfwide.integrations import fbgemm
from halfwide.integrations.dependencies import TORCHREC

KERNELS = "distributed.batched_embedding_kernel"  # the module of TorchRec's that builds FBGEMM's two classes
SPLIT = "SplitTableBatchedEmbeddingBagsCodegen"
DENSE = "DenseTableBatchedEmbeddingBagsCodegen"
_BF16_OUTPUT = fbgemm.SparseType.BF16.as_int()
_SPLIT_TAKES = frozenset(inspect.signature(fbgemm.SplitTableBatchedEmbeddingBagsCodegen.forward).parameters)
_DENSE_TAKES = frozenset(inspect.signature(fbgemm.DenseTableBatchedEmbeddingBagsCodegen.forward).parameters)


def _check_keywords(given: dict[str, Any], known: frozenset[str]) -> None:
    if unknown := [name for name in given if name not in known]:
        raise TORCHREC.changed(f"the tables' forward is also given {', '.join(unknown)}")


def _refuse(self: object, method: str, /, *args: object, **kwargs: object) -> NoReturn:
    raise NotImplementedError(f"halfwide's {type(self).__name__} has no {method}")


def _hollow(name: str) -> Any:
    """FBGEMM's class, with none of its behaviour.

    To a module that is no instance of it, TorchRec passes no variable batch sizes, and it doesn't average its replicas.
    """
    stock = TORCHREC.find(KERNELS, name)
    if not isinstance(stock, type) or not issubclass(stock, nn.Module):
        raise TORCHREC.changed(f"{KERNELS}.{name} is {stock!r}, and no module class")
    methods = [key for key, value in vars(stock).items() if inspect.isfunction(value) and not key.startswith("_")]
    refusals = {method: functools.partialmethod(_refuse, method) for method in methods}
    return type(f"Hollow{name}", (stock,), {**refusals, "__init__": nn.Module.__init__})


class SplitTables(fbgemm.SplitTableBatchedEmbeddingBagsCodegen, _hollow(SPLIT)):  # type: ignore[misc]
    """TorchRec asks for views of the tables once, and every `state_dict()` hands out those same views."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._lent: list[Tensor] = []  # the view of each table that TorchRec holds, if there is a cache
        self._writes_seen: list[int] = []  # the version of each view, when the cache last agreed with it
        super().__init__(*args, **kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        _check_keywords(kwargs, _SPLIT_TAKES)
        # TorchRec's buffer is FP16 for any 16-bit output. It is still unwritten, and TorchRec goes on with the result.
        buffer = kwargs.get("vbe_output")
        if buffer is not None and buffer.dtype == torch.float16 and self.output_dtype == _BF16_OUTPUT:
            kwargs["vbe_output"] = torch.empty_like(buffer, dtype=torch.bfloat16)
        if self._lent:
            self._note_writes()
        return super().forward(*args, **kwargs)

    def split_embedding_weights(self) -> list[Tensor]:
        tables = super().split_embedding_weights()
        if self.cache_shape is None:
            return tables
        if [view.data_ptr() for view in self._lent] != [table.data_ptr() for table in tables]:
            # `data` has a version counter of its own, which then counts only the caller's writes to this one table.
            self._lent = [table.data for table in tables]
        self._note_writes()
        return [view.detach() for view in self._lent]

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _note_writes(self) -> None:
        self._writes_seen = [_compat.version_of(view) for view in self._lent]

    def flush_for_load(self) -> None:
        """Write the cache back, except over a table into which a checkpoint has just been read in place."""
        lent = zip(self._lent, self._writes_seen, self.locations, strict=False)
        written = [view for view, seen, location in lent if location == "cached" and _compat.version_of(view) != seen]
        if len(written) < self.locations.count("cached"):
            copies = [view.to("cpu", copy=True) for view in written]
            self.flush()
            for view, copy in zip(written, copies, strict=True):
                view.copy_(copy)
        self._note_writes()

    @property
    def lxu_cache_locations_list(self) -> NoReturn:
        """Only TorchRec's stashing reads this."""
        raise NotImplementedError("halfwide's cache can't be stashed between a forward pass and its backward")

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_lent": [], "_writes_seen": []}


class DenseTables(fbgemm.DenseTableBatchedEmbeddingBagsCodegen, _hollow(DENSE)):  # type: ignore[misc]
    """The tables of the compute kernel "dense"."""

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        _check_keywords(kwargs, _DENSE_TAKES)
        return super().forward(*args, **kwargs)

    def prefetch(self, *args: Any, **kwargs: Any) -> None:
        """TorchRec calls this wherever it finds it, with the Split class's arguments. There is no cache to fill."""


@functools.cache
def guard_quantization() -> None:
    """Keep TorchRec's `EmbeddingQuantizationUtils` from tables in host memory.

    It frees each buffer as it replaces it, so a module itself could refuse only when its rows were gone.
    """
    utils = TORCHREC.find("distributed.utils", "EmbeddingQuantizationUtils")
    stock = TORCHREC.read(utils, "quantize_embedding_modules")
    find_tables = TORCHREC.find("distributed.utils", "_group_sharded_modules")

    @functools.wraps(stock)
    def quantize_embedding_modules(self: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        for tables in find_tables(module):
            if isinstance(tables, SplitTables) and set(tables.locations) != {"device"}:
                raise NotImplementedError(
                    f"EmbeddingQuantizationUtils would take the host memory of the tables {tables.table_names} away; "
                    "load the model's state_dict() into one whose compute kernels are 'fused', and quantise that"
                )
        return stock(self, module, *args, **kwargs)

    utils.quantize_embedding_modules = quantize_embedding_modules
