import pytest

import halfwide as hw
from tests.embedding.conftest import TORCH, TRITON, _one_thread, kernel_runner  # noqa: F401
from tests.support.logprobs import fused_on


@pytest.fixture(params=TORCH + TRITON)
def head_runner(request):
    """Each route, forced, on each device that can run it."""
    with hw.options(route=request.param.route, target=request.param.target):
        yield request.param


@pytest.fixture
def head_device(head_runner):
    """The device of `head_runner`. The test fails unless it calls the fused op, and only on that runner's route."""
    with fused_on(head_runner.route):
        yield head_runner.device
