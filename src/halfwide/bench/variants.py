"""Making the variants of a call: on the portable kernels, in a CUDA graph, and by peers that may be missing or fail."""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import ParamSpec, TypeVar

import torch

import halfwide as hw
from halfwide.bench.progress import log, skip
from halfwide.bench.reports import OURS

P = ParamSpec("P")
T = TypeVar("T")

PORTABLE = f"{OURS}, portable"


def on_portable(call: Callable[P, T]) -> Callable[P, T]:
    """`call`, with the portable kernels wherever the `triton` route runs. A backward pass follows its forward."""

    def forced(*args: P.args, **kwargs: P.kwargs) -> T:
        with hw.options(backend="portable"):
            return call(*args, **kwargs)

    return forced


def captured(call: Callable[[], T], device: torch.device) -> Callable[[], T]:
    """The replay of a CUDA graph of `call`, which is warm already. Each replay overwrites the same results."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(device)
    torch.cuda.synchronize(device)
    with torch.cuda.stream(stream):
        # A wait for the device would spoil the capture, and torch's state with it. In this dry run it only raises.
        before = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("error")
        try:
            call()
        finally:
            torch.cuda.set_sync_debug_mode(before)
        with torch.cuda.graph(graph, stream=stream):
            results = call()

    def replay() -> T:
        graph.replay()
        return results

    return replay


def first_line(error: Exception) -> str:
    line, _, _ = str(error).strip().partition("\n")
    return f"{type(error).__name__}: {line}"


@functools.cache
def find_package(name: str, peer: str) -> ModuleType | None:
    """Import a peer's package, or say once why it can't be."""
    try:
        return importlib.import_module(name)
    except Exception as error:  # one with compiled parts can fail in any way
        log.warning("No %s here: %s", peer, first_line(error))
        return None


@contextlib.contextmanager
def unless_it_fails(what: str, skipped: list[str]) -> Iterator[None]:
    """If a peer raises in the block, add `what` to `skipped` and go on after it."""
    try:
        yield
    except torch.AcceleratorError:
        raise  # the device is lost
    except Exception as error:
        skip(what, first_line(error), skipped)
