import pytest
import torch

import halfwide as hw
from tests.conftest import Backend
from tests.support.checks import runs_on

TORCH = [
    pytest.param(Backend("cpu", "torch"), id="cpu-torch"),
    pytest.param(Backend("cuda", "torch"), id="cuda-torch", marks=pytest.mark.gpu),
]
TRITON = [
    pytest.param(Backend("cpu", "triton", "sm_90"), id="cpu-triton", marks=pytest.mark.interpreter),
    pytest.param(Backend("cuda", "triton"), id="cuda-triton", marks=pytest.mark.gpu),
]


@pytest.fixture(autouse=True)
def _one_thread():
    """While another test has the other cores, each small `index_add_` would wait 20 ms for its threads."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(params=TORCH + TRITON)
def bag_backend(request):
    """Each route, forced, on each device that can run it."""
    with hw.options(route=request.param.route, target=request.param.target):
        yield request.param


@pytest.fixture
def bag_device(bag_backend):
    """The device of `bag_backend`. The test fails unless it makes calls, and they all take that backend's route."""
    with runs_on(bag_backend.route):
        yield bag_backend.device


@pytest.fixture(params=TRITON)
def kernel_backend(request):
    """Where the kernels can run. No route is forced."""
    with hw.options(target=request.param.target):
        yield request.param
