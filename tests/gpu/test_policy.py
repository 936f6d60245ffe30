"""Robot policies and TorchScript files on the GPU."""

import pytest

from tests.daemon.test_policies import *  # noqa: F403
from tests.support import connect

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:.*torch.jit")]


@pytest.fixture(scope="module")
def device():
    return "cuda:0"


async def test_only_what_does_no_work_on_the_host_is_captured(daemon):
    async with connect(daemon) as client:
        workloads = client.status.workloads
    graphs = {name for name, each in workloads.items() if each.execution.launch == "graph"}
    assert graphs == {"detect", "traced"}, workloads
