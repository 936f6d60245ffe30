"""Frames through a daemon on the CPU, to each kind of model."""

import pytest

from tests import served_frames
from tests.images import saved, scene
from tests.onnx_text import write
from tests.served_frames import ECHO
from tests.support import connect, serving


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    folder = tmp_path_factory.mktemp("frames")
    (folder / "example.png").write_bytes(saved(scene(50, 40)))
    onnx = {"model": str(write(folder / "echo.onnx", ECHO)), "example": str(folder / "example.png")}
    workloads = served_frames.workloads() | {"onnx": served_frames.camera(onnx)}
    together = {"group": "all", "profile": {"run_ms": 1}}
    with serving(None, {name: each | together for name, each in workloads.items()}) as daemon:
        yield daemon


@pytest.mark.parametrize("name", ["camera", "onnx"])
async def test_frames_and_files_become_the_references_tensor(daemon, name):
    async with connect(daemon) as client:
        await served_frames.check_raw_frames(client, name)
        await served_frames.check_files(client, name, most_levels=0)


async def test_states_pipelines_varying_shapes_and_streams_take_frames(daemon):
    async with connect(daemon) as client:
        await served_frames.check_other_kinds_of_model(client)
