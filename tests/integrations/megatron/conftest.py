import pytest

from tests.integrations.megatron.ranks import run_all, selected_scenarios


@pytest.fixture(scope="session")
def check_megatron(request, tmp_path_factory):
    """One pair of processes for all the tests that need two."""
    pytest.importorskip("megatron", reason="run `make test-megatron`")
    return run_all(selected_scenarios(request.session, "check_megatron"), tmp_path_factory.mktemp("megatron"))
