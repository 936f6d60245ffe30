"""Armed workers on the GPU."""

import pytest

from tests.daemon.test_doorbells import *  # noqa: F403

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def device():
    return "cuda:0"
