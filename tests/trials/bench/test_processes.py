import asyncio
import contextlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

from schedd.errors import ScheddError
from schedd.trials.bench.mps import PROGRAM, mps_environment
from schedd.trials.remote import Remote
from tests.support import alive, eventually


class Agent:
    async def echo(self, value):
        return os.getpid(), value

    async def fail(self):
        raise ValueError("no good")

    async def hang(self):
        await asyncio.Event().wait()


@contextlib.asynccontextmanager
async def agent():
    yield Agent()


def test_an_error_leaves_a_remote_usable_and_a_hang_ends_it():
    with Remote(f"{__name__}:agent") as remote:
        remote.tell("fail")
        with pytest.raises(ScheddError, match="ValueError: no good"):
            remote.ask("echo", 1, timeout_s=120)
        large = os.urandom(5_000_000)
        pid, echoed = remote.ask("echo", large)
        assert echoed == large
        with pytest.raises(ScheddError, match="hang did not end"):
            remote.ask("hang", timeout_s=0.1)
        eventually(lambda: not alive(pid))
        with pytest.raises(ScheddError, match="hang did not end"):
            remote.ask("echo", 3)


@pytest.fixture
def mps(tmp_path):
    program = tmp_path / PROGRAM
    source = (Path(__file__).parent / "mps_stand_in.py").read_text()
    program.write_text(f"#!{sys.executable}\n{source}")
    program.chmod(0o755)
    return mps_environment(str(tmp_path)) | {"PATH": str(tmp_path)}


def was_quit(mps):
    return "quit" in Path(mps["CUDA_MPS_PIPE_DIRECTORY"], "control").read_text()


def test_mps_with_no_server_is_no_result_and_is_quit(mps):
    with (
        pytest.raises(ScheddError, match="no MPS server"),
        Remote("schedd.trials.bench.mps:control", env=mps) as remote,
    ):
        remote.ask("check_in_use", timeout_s=120)
    assert was_quit(mps)


def test_mps_is_quit_when_the_benchmark_is_killed(mps):
    script = (
        "import os; from schedd.trials.remote import Remote\n"
        f"remote = Remote('schedd.trials.bench.mps:control', env={mps!r})\n"
        "remote.answer(120); os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", script], timeout=200).returncode == -9
    eventually(lambda: was_quit(mps))


def test_a_pytorch_that_cannot_use_the_gpu_is_named_and_asked_no_more(capfd):
    with Remote("schedd.trials.bench.bare:Bare", True, env={"CUDA_VISIBLE_DEVICES": ""}) as bare:
        bare.tell("load", {})
        with pytest.raises(ScheddError, match=r"PyTorch \S+ cannot use the GPU"):
            bare.ask("replay_ms", "resnet", timeout_s=120)
    assert "Traceback" not in capfd.readouterr().err
