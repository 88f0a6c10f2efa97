import pytest

from tests.embedding.conftest import _one_thread, bag_device, bag_runner  # noqa: F401
from tests.grouped.conftest import expert_device, expert_runner  # noqa: F401
from tests.head.conftest import head_device, head_runner  # noqa: F401
from tests.moe.conftest import layer_device, layer_runner  # noqa: F401
from tests.stress.workloads import WORKLOADS


@pytest.fixture(scope="module", params=WORKLOADS)
def workload(request):
    """Its name. The scope puts a workload's tests side by side, where one worker compiles their kernels once."""
    return request.param
