import contextlib

import pytest

import halfwide as hw
from tests.conftest import Backend
from tests.embedding.conftest import _one_thread, kernel_backend  # noqa: F401
from tests.support.checks import runs_on
from tests.support.vendor import stand_in_vendor

BACKENDS = [
    pytest.param(Backend("cpu", "torch"), id="cpu-torch"),
    pytest.param(Backend("cpu", "blas", "gfx942"), id="cpu-blas"),
    pytest.param(Backend("cpu", "triton", "sm_90"), id="cpu-triton", marks=pytest.mark.interpreter),
    *(pytest.param(Backend("cuda", r), id=f"cuda-{r}", marks=pytest.mark.gpu) for r in ("triton", "blas", "torch")),
]


@pytest.fixture(params=BACKENDS)
def expert_backend(request):
    """Each route, forced, on each device that can run it."""
    backend = request.param
    vendor = stand_in_vendor() if (backend.device, backend.route) == ("cpu", "blas") else contextlib.nullcontext()
    with vendor, hw.options(route=backend.route, target=backend.target):
        yield backend


@pytest.fixture
def expert_device(expert_backend):
    """The device of `expert_backend`. The test fails unless it makes calls, and they all take that backend's route."""
    with runs_on(expert_backend.route):
        yield expert_backend.device
