"""Frames are converted within the job's graph, to the CPU's pixels, and nvJPEG comes close."""

from types import SimpleNamespace

import numpy as np
import pytest

from schedd.client import JobRefused
from schedd.worker import arrays
from schedd.worker.frames.converters import CudaConverter
from tests import served_frames
from tests.frames import CASES, assert_as_the_reference, conversion, frame, noise, without_tables
from tests.images import photograph, saved
from tests.onnx_text import write
from tests.served_frames import ECHO, SIZE, camera, levels_from_the_cpus
from tests.support import connect, external, serving

pytestmark = pytest.mark.gpu
MOST_LEVELS, MEAN_LEVELS = 1, 0.05  # that nvJPEG's pixels differ by, once they are resized
COPY = """extern "C" __global__ void copy(const float *x, float *y) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    y[i] = x[i];
}"""


def test_the_kernels_give_the_references_pixels():
    from schedd.system.cuda_driver import call, cu
    from schedd.worker.cuda.context import open_context

    stream = open_context({}, "").new_stream(urgent=False)
    runner = SimpleNamespace(
        target=SimpleNamespace(stream=int(stream)),
        allocate=lambda nbytes: int(call(cu.cuMemAlloc, nbytes)),
        upload=lambda *copy: call(cu.cuMemcpyHtoDAsync, *copy, stream),
        download=lambda *copy: call(cu.cuMemcpyDtoHAsync, *copy, stream),
        wait=lambda: call(cu.cuStreamSynchronize, stream),
    )
    place = runner.allocate(16 << 20)
    large = frame("nv12", 1920, 1080, stride=2048), *served_frames.CAMERA
    for of, *tensor in [*CASES, large]:
        how, data = conversion(of, *tensor), noise(of)
        arrays.upload(runner, place, data)
        CudaConverter(of, how, runner).enqueue(place, place)
        assert_as_the_reference(arrays.download(runner, place, how.canvas.spec), of, data, *tensor)


def copying_kernel(folder):
    (folder / "copy.cu").write_text(COPY)
    outputs = {"y": served_frames.tensor(*served_frames.CAMERA)}
    kernel = {"grid": 108, "block": 256, "outputs": outputs}
    return camera({"model": str(folder / "copy.cu"), "kernel": kernel})


async def test_a_green_context_takes_frames(tmp_path):
    """Before the other daemon starts, as a GPU has only one."""
    workloads = {"kernel": copying_kernel(tmp_path) | {"partition": "small"}}
    device, partitions = {"id": "cuda:0", "split": "green"}, {"small": {"sms": 8}, "rest": {}}
    with serving(None, workloads, device=device, partitions=partitions) as daemon:
        async with connect(daemon) as client:
            await served_frames.check_raw_frames(client, "kernel")
            await served_frames.check_files(client, "kernel", MOST_LEVELS)
            print(client.status.workloads["kernel"].pictures["x"].note)


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    import onnxruntime

    folder = tmp_path_factory.mktemp("frames")
    workloads = served_frames.workloads()
    for name in workloads.keys() - {"camera"}:
        workloads[name]["group"] = "others"
    workloads["kernel"] = copying_kernel(folder)
    if "CUDAExecutionProvider" in onnxruntime.get_available_providers():
        workloads["onnx"] = camera({"model": str(write(folder / "echo.onnx", ECHO))})
    with serving(None, workloads | {"rival": external(1)}, device={"id": "cuda:0"}) as daemon:
        yield daemon


@pytest.mark.parametrize("name", ["camera", "kernel", "onnx"])
async def test_each_runtime_takes_frames_in_its_graph(daemon, name):
    async with connect(daemon) as client:
        if name not in client.status.workloads:
            pytest.skip("needs onnxruntime-gpu")
        assert client.status.workloads[name].execution.launch == "graph"
        await served_frames.check_raw_frames(client, name)
        await served_frames.check_files(client, name, MOST_LEVELS)


async def test_states_pipelines_varying_shapes_and_streams_take_frames(daemon):
    async with connect(daemon) as client:
        await served_frames.check_other_kinds_of_model(client)


async def test_nvjpeg_comes_close_to_pillow(daemon):
    photo = photograph(*SIZE)
    files = {
        **{kind: saved(photo, "JPEG", subsampling=kind) for kind in ("4:4:4", "4:2:2", "4:2:0")},
        "grey": saved(photo.convert("L"), "JPEG"),
        "restarts": saved(photo, "JPEG", restart_marker_rows=1),
        "optimised": saved(photo, "JPEG", quality=95, optimize=True),
        "UVC": without_tables(saved(photo, "JPEG", subsampling="4:2:2")),
    }
    async with connect(daemon) as client:
        note = client.status.workloads["camera"].pictures["x"].note
        if note and ("nvJPEG is missing" in note or "no JPEG engine" in note):
            pytest.skip(note)
        assert note is None
        gaps = {}
        for kind, file in files.items():
            levels = levels_from_the_cpus(await client.infer("camera", x=file), file)
            gaps[kind] = round(levels[..., 21:75, :].mean(), 3), round(levels.max())
    print(gaps)
    assert "engine refused" not in daemon.log
    assert (np.max(list(gaps.values()), 0) <= (MEAN_LEVELS, MOST_LEVELS)).all(), gaps


async def test_a_jpeg_that_lost_data_is_refused(daemon):
    kinds = [{}, {"restart_marker_rows": 1}, {"subsampling": "4:2:2"}, {"subsampling": "4:4:4"}]
    async with connect(daemon) as client:
        for kind in kinds:
            file = saved(photograph(*SIZE), "JPEG", **kind)
            with pytest.raises(JobRefused, match="is truncated"):
                await client.infer("camera", x=file[:4000] + file[-4000:])
            result = await client.infer("camera", x=file)
            assert levels_from_the_cpus(result, file).max() <= MOST_LEVELS + 1e-3, kind
