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


def interpreting_only(count, names, values):
    """Like `parametrize`, for a test of `bag_backend`. The interpreter is slow, and gets only the first few values."""
    rows = []
    for number, value in enumerate(values):
        own = value if "," in names else (value,)
        for backend in TORCH + TRITON[number >= count :]:
            rows.append(pytest.param(*own, *backend.values, marks=backend.marks, id=f"{backend.id}-{value}"))
    return pytest.mark.parametrize(f"{names},bag_backend", rows, indirect=["bag_backend"])


# For a test of `bag_backend` that would take the interpreter long, and show little more there.
not_interpreted = pytest.mark.parametrize("bag_backend", TORCH + TRITON[1:], indirect=True)


@pytest.fixture(autouse=True)
def _one_thread(one_thread):
    """For every test of a folder whose conftest has this name."""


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


@pytest.fixture
def routed(device):
    """A device. The test fails unless it makes calls, and they all take that device's default route."""
    torch._dynamo.reset()
    with runs_on("triton" if device == "cuda" else "torch"):
        yield device
