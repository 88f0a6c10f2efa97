"""16-bit in, FP32 out. Importing halfwide touches no GPU and imports no Triton."""

import halfwide.torch_check  # noqa: F401  (first, since the rest needs torch)
from halfwide import nn, optim
from halfwide.dispatch.library import explain
from halfwide.dispatch.options import options
from halfwide.dispatch.routes import FallbackWarning, RouteError
from halfwide.dispatch.tables import TuningWarning
from halfwide.dispatch.trace import Call, trace
from halfwide.embedding.bounds import BoundsWarning
from halfwide.embedding.host.settings import Cache, CacheStatistics
from halfwide.gemm.api import linear, mm
from halfwide.grouped.api import grouped_mm, grouped_wgrad
from halfwide.head.api import cross_entropy, logits, logprobs, token_statistics
from halfwide.head.listed import TopLogprobs, logprobs_at, top_logprobs
from halfwide.head.lora import LoRA
from halfwide.head.problem import DEFAULT_SCRATCH
from halfwide.head.sampling import RankedSample, Sample, sample
from halfwide.head.settings import MAX_TOP_LOGPROBS
from halfwide.head.statistics import TokenStatistics
from halfwide.moe.activations import Activation
from halfwide.moe.api import grouped_mlp, moe  # which takes the name of the subpackage: see its docstring
from halfwide.saved_trace import save_trace

__version__ = "0.1.0"
__all__ = [
    "DEFAULT_SCRATCH",
    "MAX_TOP_LOGPROBS",
    "Activation",
    "BoundsWarning",
    "Cache",
    "CacheStatistics",
    "Call",
    "FallbackWarning",
    "LoRA",
    "RankedSample",
    "RouteError",
    "Sample",
    "TokenStatistics",
    "TopLogprobs",
    "TuningWarning",
    "cross_entropy",
    "explain",
    "grouped_mlp",
    "grouped_mm",
    "grouped_wgrad",
    "linear",
    "logits",
    "logprobs",
    "logprobs_at",
    "mm",
    "moe",
    "nn",
    "optim",
    "options",
    "sample",
    "save_trace",
    "token_statistics",
    "top_logprobs",
    "trace",
]
