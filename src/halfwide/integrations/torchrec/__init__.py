"""TorchRec's sharders on halfwide's embedding kernels. TorchRec is imported when one of these names is first used."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from halfwide.integrations.torchrec.sharded import embedding_modules
    from halfwide.integrations.torchrec.sharders import EmbeddingBagCollectionSharder, EmbeddingCollectionSharder

__all__ = ["EmbeddingBagCollectionSharder", "EmbeddingCollectionSharder", "embedding_modules"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home = "sharded" if name == "embedding_modules" else "sharders"
    try:
        return getattr(importlib.import_module(f"{__name__}.{home}"), name)
    except ImportError as error:
        if isinstance(error.__cause__, ModuleNotFoundError) and error.__cause__.name == "fbgemm_gpu":
            error.add_note("To do without FBGEMM, first call halfwide.integrations.fbgemm.provide_fbgemm_gpu().")
        raise
