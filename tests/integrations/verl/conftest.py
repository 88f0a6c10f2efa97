import importlib.util

import pytest

from tests.integrations.megatron.ranks import selected_scenarios
from tests.integrations.verl.ranks import prepare
from tests.support.ranks import run_on_two


@pytest.fixture(scope="session")
def check_verl(request, tmp_path_factory):
    """One pair of processes for all the tests. This one never imports verl, which takes longer than they do."""
    if importlib.util.find_spec("verl") is None:
        pytest.skip("run `make test-verl`")
    return run_on_two(prepare, selected_scenarios(request.session, "check_verl"), tmp_path_factory.mktemp("verl"))
