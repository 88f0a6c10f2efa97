"""Running the `halfwide` command in this process."""

import contextlib
import json
import os
from unittest import mock

from typer.testing import CliRunner

import halfwide as hw
from halfwide.cli.app import app


def run(*arguments, status=0):
    result = CliRunner().invoke(app, [str(argument) for argument in arguments], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def run_json(*arguments):
    return json.loads(run(*arguments, "--json").stdout)


@contextlib.contextmanager
def forcing_backend(name):
    """As if this process had started with HALFWIDE_BACKEND set, which halfwide reads only when it is imported."""
    with mock.patch.dict(os.environ, HALFWIDE_BACKEND=name), hw.options(backend=name):
        yield
