"""Running TorchRec on two gloo processes."""

import logging
import warnings
from functools import partial

from tests.support.ranks import run_on_two


def _prepare():
    warnings.filterwarnings("ignore", module="torch|fbgemm")  # about each other's deprecations
    logging.disable(logging.WARNING)


run_all = partial(run_on_two, _prepare)
