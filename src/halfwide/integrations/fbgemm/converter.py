"""Showing FBGEMM's `SplitEmbInferenceConverter` our tables, without importing FBGEMM.

The converter finds what to quantise with `isinstance`, against a global name of its module, and passes silently over
anything else. Whenever that module is imported, before ours or after, the name is made to stand for our class too.
"""

import importlib.machinery
import sys
import warnings
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from torch import Tensor

from halfwide.integrations.dependencies import FBGEMM, HostChangedError
from halfwide.integrations.fbgemm.split import SplitTableBatchedEmbeddingBagsCodegen

_MODULE = f"{FBGEMM.package}.split_embedding_inference_converter"
_NAME = SplitTableBatchedEmbeddingBagsCodegen.__name__


class _Convertible:
    """Stands for our class in `isinstance`."""

    def __instancecheck__(self, module: object) -> bool:
        if not isinstance(module, SplitTableBatchedEmbeddingBagsCodegen):
            return False
        if module.feature_table_map != list(range(len(module.tables))):
            raise NotImplementedError(
                f"FBGEMM's converter would drop feature_table_map={module.feature_table_map}; quantise "
                "split_embedding_weights() into an IntNBitTableBatchedEmbeddingBagsCodegen that is given that map"
            )
        return True


def _adapt(converter: ModuleType) -> None:
    try:
        stock_class = FBGEMM.read(converter, _NAME)
        stock_quantize = FBGEMM.read(converter, "quantize_embs")
    except HostChangedError as error:  # raising would also stop those who convert only FBGEMM's own tables
        warnings.warn(f"{error}. Its inference converter may pass over halfwide's tables.", stacklevel=1)
        return

    def quantize_embs(weight: Tensor, *args: Any, **kwargs: Any) -> Any:
        """The integer quantisers read a table of any type as FP32, and so make NaNs of a narrower one."""
        return stock_quantize(weight.float(), *args, **kwargs)

    vars(converter).update({_NAME: (_Convertible(), stock_class), "quantize_embs": quantize_embs})


class _Finder:
    """For `sys.meta_path`. It leaves every other module to the finders after it."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> Any:
        if name != _MODULE:
            return None
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path, target)
        if spec is not None:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == _MODULE:  # the files of an archive share one loader
                    _adapt(module)

            spec.loader.exec_module = exec_module
        return spec


def register() -> None:
    """Adapt the converter's module now, or else when it is imported."""
    if (converter := sys.modules.get(_MODULE)) is not None:
        _adapt(converter)
    else:
        sys.meta_path.insert(0, _Finder())
