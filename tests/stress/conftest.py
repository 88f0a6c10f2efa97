from tests.embedding.conftest import _one_thread, bag_backend, bag_device  # noqa: F401
from tests.grouped.conftest import expert_backend, expert_device  # noqa: F401
from tests.logprobs.conftest import head_backend, head_device  # noqa: F401
