"""Host tables as the rest of torch sees them: in `named_buffers()`, and in a state dict that is kept for later."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from halfwide.embedding.proxies import Proxy


class Coherent(Proxy):
    """Host memory whose newest rows may be in a cache, or on their way. Each use first waits for `settle`."""

    memory: Tensor
    settle: Callable[[], None]

    def resolve(self) -> Tensor:
        self.settle()
        return self.memory


def wrap(memory: Tensor, settle: Callable[[], None]) -> Coherent:
    proxy = memory.detach().as_subclass(Coherent)
    proxy.memory, proxy.settle = memory, settle
    return proxy


def settled(tensor: Any) -> Any:
    """The memory, brought up to date."""
    return tensor.resolve() if type(tensor) is Coherent else tensor


def unwrap(tensor: Any) -> Any:
    """The memory as it lies."""
    return tensor.memory if type(tensor) is Coherent else tensor
