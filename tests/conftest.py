import contextlib
import functools
from typing import NamedTuple

import pytest
import torch
from torch.utils._device import _device_constructors

import halfwide as hw
from halfwide import _compat
from halfwide.dispatch import plans, races, routes, tables, toolchain
from halfwide.head import repeats
from tests.support.vendor import stand_in_vendor

if toolchain.interpreting():
    from tests.support.interpreter import repair

    repair()

# `with torch.device(...)` lists torch's constructors once. Within a test, it would miss the real `empty`.
_device_constructors()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("GPU level: there is no GPU here")
    if item.get_closest_marker("interpreter") and not toolchain.interpreting():
        pytest.skip("interpreter level: run TRITON_INTERPRET=1 pytest -m interpreter")


@pytest.fixture(autouse=True)
def fresh_state(monkeypatch, tmp_path):
    """Seed, forget plans and warnings, and fill each new tensor with NaN, so that an unwritten element shows."""
    torch.manual_seed(0)
    plans.cache.clear()
    repeats.known.clear()
    routes._warned.clear()
    monkeypatch.setenv("HALFWIDE_TUNING", str(tmp_path / "tables"))  # never the user's own
    tables.loaded.cache_clear()
    races.known.cache_clear()
    toolchain.probe_triton.cache_clear()
    stock_empty = torch.empty

    def poisoned(allocate, *args, **kwargs):
        tensor = allocate(*args, **kwargs)
        # Tests of huge strides rely on their storage staying untouched.
        fills = tensor.is_floating_point() and type(tensor) is torch.Tensor and tensor.numel() < 2**27
        return tensor.detach().fill_(torch.nan).requires_grad_(tensor.requires_grad) if fills else tensor

    for owner, name in [(torch, "empty"), (_compat, "empty_on_gpu")]:
        monkeypatch.setattr(owner, name, functools.partial(poisoned, getattr(owner, name)))
    return stock_empty


@pytest.fixture
def stock_torch(fresh_state, monkeypatch):
    """For tests in which torch's own tools inspect `torch.empty`, or that count allocations."""
    monkeypatch.setattr(torch, "empty", fresh_state)


class Runner(NamedTuple):
    device: str
    route: str
    target: str | None = None


def _runners(*names):
    known = [
        (Runner("cpu", "widen"), ()),
        (Runner("cpu", "blas", "gfx942"), ()),
        (Runner("cpu", "triton", "gfx1100"), pytest.mark.interpreter),
        (Runner("cpu", "triton", "sm_90"), pytest.mark.interpreter),
        *((Runner("cuda", route), pytest.mark.gpu) for route in ("triton", "blas", "widen")),
    ]
    return [pytest.param(b, marks=marks, id="-".join(filter(None, b))) for b, marks in known if b.route in names]


@contextlib.contextmanager
def _forced(runner):
    stand_in = stand_in_vendor() if (runner.device, runner.route) == ("cpu", "blas") else contextlib.nullcontext()
    with stand_in, hw.options(route=runner.route, target=runner.target):
        yield runner


@pytest.fixture(params=_runners("triton", "blas", "widen"))
def runner(request):
    """Each route, forced, on each device that can run it."""
    with _forced(request.param) as forced:
        yield forced


@pytest.fixture(params=_runners("triton", "widen"))
def promising_runner(request):
    """The routes that keep `precise` and `batch_invariant`."""
    with _forced(request.param) as forced:
        yield forced


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def one_thread():
    """While another test has the other cores, each small `index_add_` would wait 20 ms for its threads."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
