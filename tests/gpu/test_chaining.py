"""Chained jobs on the GPU."""

import pytest

from tests.daemon.test_chaining import *  # noqa: F403

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def device():
    return "cuda:0"
