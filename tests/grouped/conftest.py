import contextlib

import pytest

import halfwide as hw
from tests.conftest import Runner
from tests.embedding.conftest import _one_thread, kernel_runner  # noqa: F401
from tests.support.checks import runs_on
from tests.support.vendor import stand_in_vendor

RUNNERS = [
    pytest.param(Runner("cpu", "torch"), id="cpu-torch"),
    pytest.param(Runner("cpu", "blas", "gfx942"), id="cpu-blas"),
    pytest.param(Runner("cpu", "triton", "sm_90"), id="cpu-triton", marks=pytest.mark.interpreter),
    *(pytest.param(Runner("cuda", r), id=f"cuda-{r}", marks=pytest.mark.gpu) for r in ("triton", "blas", "torch")),
]


@pytest.fixture(params=RUNNERS)
def expert_runner(request):
    """Each route, forced, on each device that can run it."""
    runner = request.param
    vendor = stand_in_vendor() if (runner.device, runner.route) == ("cpu", "blas") else contextlib.nullcontext()
    with vendor, hw.options(route=runner.route, target=runner.target):
        yield runner


@pytest.fixture
def expert_device(expert_runner):
    """The device of `expert_runner`. The test fails unless it makes calls, and they all take that runner's route."""
    with runs_on(expert_runner.route):
        yield expert_runner.device
