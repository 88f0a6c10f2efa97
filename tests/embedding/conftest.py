import pytest
import torch

import halfwide as hw
from tests.conftest import Runner
from tests.support.checks import runs_on

TORCH = [
    pytest.param(Runner("cpu", "torch"), id="cpu-torch"),
    pytest.param(Runner("cuda", "torch"), id="cuda-torch", marks=pytest.mark.gpu),
]
TRITON = [
    pytest.param(Runner("cpu", "triton", "sm_90"), id="cpu-triton", marks=pytest.mark.interpreter),
    pytest.param(Runner("cuda", "triton"), id="cuda-triton", marks=pytest.mark.gpu),
]


def interpreting_only(count, names, values):
    """Like `parametrize`, for a test of `bag_runner`. The interpreter is slow, and gets only the first few values."""
    rows = []
    for number, value in enumerate(values):
        own = value if "," in names else (value,)
        for runner in TORCH + TRITON[number >= count :]:
            rows.append(pytest.param(*own, *runner.values, marks=runner.marks, id=f"{runner.id}-{value}"))
    return pytest.mark.parametrize(f"{names},bag_runner", rows, indirect=["bag_runner"])


# For a test of `bag_runner` that would take the interpreter long, and show little more there.
not_interpreted = pytest.mark.parametrize("bag_runner", TORCH + TRITON[1:], indirect=True)


@pytest.fixture(autouse=True)
def _one_thread(one_thread):
    """For every test of a folder whose conftest has this name."""


@pytest.fixture(params=TORCH + TRITON)
def bag_runner(request):
    """Each route, forced, on each device that can run it."""
    with hw.options(route=request.param.route, target=request.param.target):
        yield request.param


@pytest.fixture
def bag_device(bag_runner):
    """The device of `bag_runner`. The test fails unless it makes calls, and they all take that runner's route."""
    with runs_on(bag_runner.route):
        yield bag_runner.device


@pytest.fixture(params=TRITON)
def kernel_runner(request):
    """Where the kernels can run. No route is forced."""
    with hw.options(target=request.param.target):
        yield request.param


@pytest.fixture
def routed(device):
    """A device. The test fails unless it makes calls, and they all take that device's default route."""
    torch._dynamo.reset()
    with runs_on("triton" if device == "cuda" else "torch"):
        yield device
