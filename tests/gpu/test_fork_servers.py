"""CUDA builds of the frameworks can be imported before a fork, and CUDA set up after it."""

import os
import subprocess
import sys

import numpy as np
import pytest

from schedd.daemon.workers.specs import _NO_ARROW_THREAD
from schedd.devices.users import has_context
from tests.daemon.workers.test_fork_servers import SERVER, TELLING
from tests.daemon.workers.test_supervision import workers_of
from tests.support import child_running, connect, serving

pytestmark = pytest.mark.gpu


async def test_forked_workers_have_contexts_and_random_numbers_of_their_own(mosquitto):
    with serving(mosquitto, dict.fromkeys("ab", TELLING), device={"id": "cuda:0"}) as daemon:
        assert "the fork server" not in daemon.log
        assert has_context(child_running(daemon, SERVER).pid) is False
        assert [has_context(pid) for pid in workers_of(daemon)] == [True, True]
        async with connect(daemon) as client:
            a, b = [(await client.infer(name, x=np.float32([0])))["drawn"] for name in "ab"]
        assert (a != b).all()


def test_no_framework_spoils_the_server():
    code = """
import os, sys
from schedd.worker import fork_server
print(fork_server._import(sys.argv[1:]))
import torch
if not os.fork():
    print(torch.ones(1, device="cuda").item())
    os._exit(0)
os.wait()
"""
    modules = ["schedd.worker.cuda.runner", "torchvision", "transformers.modeling_utils"]
    modules += [f"schedd.runtimes.{name}.runtime" for name in ("pytorch", "huggingface", "onnx")]
    command = [sys.executable, "-uc", code, *modules]
    said = subprocess.check_output(
        command, env=os.environ | _NO_ARROW_THREAD, text=True, timeout=200
    )
    assert said.splitlines()[-2:] == [f"({len(modules)}, None)", "1.0"]
