"""Keeping TorchRec's `EmbeddingQuantizationUtils` from tables in host memory.

It frees each buffer as it replaces it, so that a module could refuse only when its rows were gone.
"""

import functools
from typing import Any

from halfwide.integrations.hosts import TORCHREC
from halfwide.integrations.torchrec.tables import SplitTables

_UTILS = "distributed.utils"


@functools.cache
def guard() -> None:
    utils = TORCHREC.find(_UTILS, "EmbeddingQuantizationUtils")
    stock = TORCHREC.read(utils, "quantize_embedding_modules")
    find_tables = TORCHREC.find(_UTILS, "_group_sharded_modules")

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
