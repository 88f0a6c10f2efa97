import pytest

import halfwide as hw
from tests.embedding.conftest import TORCH, TRITON, _one_thread, kernel_backend  # noqa: F401
from tests.support.logprobs import fused_on


@pytest.fixture(params=TORCH + TRITON)
def head_backend(request):
    """Each route, forced, on each device that can run it."""
    with hw.options(route=request.param.route, target=request.param.target):
        yield request.param


@pytest.fixture
def head_device(head_backend):
    """The device of `head_backend`. The test fails unless it calls the fused op, and only on that backend's route."""
    with fused_on(head_backend.route):
        yield head_backend.device
