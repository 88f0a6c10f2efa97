import pytest

import halfwide as hw
from tests.conftest import Runner
from tests.support.layers import layer_routes

COMPOSED = pytest.param(Runner("cpu", "composed"), id="cpu-composed")
INTERPRETED = pytest.param(Runner("cpu", "triton", "gfx942"), id="cpu-triton", marks=pytest.mark.interpreter)
ON_A_GPU = [pytest.param(Runner("cuda", r), id=f"cuda-{r}", marks=pytest.mark.gpu) for r in ("triton", "composed")]

# For a test of `layer_runner` that the kernels have no part in, and that would take the interpreter long.
not_interpreted = pytest.mark.parametrize("layer_runner", [COMPOSED, *ON_A_GPU], indirect=True)


@pytest.fixture(params=[COMPOSED, INTERPRETED, *ON_A_GPU])
def layer_runner(request):
    """Each route, forced, on each device that can run it."""
    with hw.options(route={"moe": request.param.route}, target=request.param.target):
        yield request.param


@pytest.fixture
def layer_device(layer_runner):
    """The device of `layer_runner`. The test fails unless it calls a layer, and each takes that runner's route."""
    with hw.trace() as calls:
        yield layer_runner.device
    assert layer_routes(calls) == {layer_runner.route}
