"""Workloads that take frames, and checks of their answers that hold on any device."""

import asyncio

import numpy as np
import pytest

from schedd.client import JobRefused
from tests.frames import IMAGENET, declared, frame, noise, reference
from tests.images import opened, saved, scene
from tests.pipelines import pipeline, step
from tests.support import critical

LETTERBOX = IMAGENET | {"resize": "letterbox", "fill": 114}
CAMERA = ("float32", (1, 3, 96, 96), LETTERBOX)
COLOUR = ("uint8", (6, 8, 3), {"resize": "crop"})
DEPTH = ("float32", (1, 6, 8), {"resize": "crop", "bits": 16, "scale": 0.001})
ECHO = "(float[1,3,96,96] x) => (float[1,3,96,96] y) { n = Neg(x)  y = Neg(n) }"
SIZE = (640, 360)
NV12, BGR = declared("nv12", *SIZE, stride=768), declared("bgr", *SIZE)
PLACED = [[640 / 96, 640 / 96, 0, -21 * 640 / 96, *SIZE]]


def tensor(dtype, shape, _=None):
    return {"dtype": dtype, "shape": list(shape)}


def python(name, **settings):
    return {"model": f"python:tests.frame_models:{name}", **settings}


def camera(table):
    """For a model whose `y` is its `x`."""
    image = LETTERBOX | {"frames": [NV12, BGR, declared("jpeg", *SIZE)]}
    return table | {"inputs": {"x": tensor(*CAMERA)}, "image": image}


def workloads():
    small = COLOUR[2] | {"frames": declared("yuyv")}
    with_jpeg = COLOUR[2] | {"frames": [declared("yuyv"), declared("jpeg")]}
    back = step("back", "builtin:to_frame", boxes="boxes", image="x", placement="at")
    return {
        "camera": camera(python("Echo", **critical(1e5))),
        "cameras": python(
            "Cameras",
            inputs={
                "colour": tensor(*COLOUR),
                "depth": tensor(*DEPTH),
                "total": tensor("float32", [1]),
            },
            state={"total": "next"},
            image=small | {"inputs": {"depth": DEPTH[2] | {"frames": declared("depth16")}}},
        ),
        "boxes": pipeline(
            back,
            inputs={
                "x": tensor(*CAMERA),
                "boxes": tensor("float32", [1, 1, 4]),
                "at": tensor("float32", [1, 6]),
            },
            image=LETTERBOX | {"frames": BGR, "placement": "at"},
        ),
        **{
            name: python(
                "Bright",
                inputs={"x": tensor(*COLOUR), "ids": tensor("int64", ["n"])},
                sizes={"n": sizes},
                image=small,
            )
            for name, sizes in (("warmed", [1, 2]), ("unwarmed", {"max": 600}))
        },
        "stream": python("describer", inputs={"x": tensor(*COLOUR)}, image=with_jpeg),
    }


def of(table):
    keys = dict(table)
    return frame(keys.pop("format"), keys.pop("width"), keys.pop("height"), **keys)


async def check_raw_frames(client, name):
    for each in map(of, (NV12, BGR)):
        shared = client.shared_array(each.spec.shape, "uint8")
        for seed in range(4):  # the third finds its segment pinned
            shared[:] = data = noise(each, seed)
            result = await client.infer(name, x=shared if seed < 3 else data)
            np.testing.assert_array_equal(result["y"], reference(each, data, *CAMERA))
            np.testing.assert_allclose(result["placement"], PLACED)
    ready = result["y"].copy()
    result = await client.infer(name, x=ready)
    np.testing.assert_array_equal(result["y"], ready)
    assert result["placement"].tolist() == [[1, 1, 0, 0, 96, 96]]


def levels_from_the_cpus(result, file):
    pixels = np.asarray(opened(file).convert("RGB"))
    expected = reference(frame("rgb", *pixels.shape[1::-1]), pixels, *CAMERA)
    return np.abs(result["y"] - expected) * 255 * np.reshape(IMAGENET["std"], (3, 1, 1))


async def check_files(client, name, most_levels):
    """A declared JPEG in each encoding, and files that the codec process takes."""
    for seed, encoding in enumerate(("tensors", "shm", "json", "image")):
        file = saved(scene(*SIZE, seed), "JPEG", quality=90)
        if encoding == "image":
            result = await client.infer_image(name, file)
        else:
            result = await client.infer(name, {"x": file}, encoding=encoding)
        assert levels_from_the_cpus(result, file).max() <= most_levels + 1e-3
        np.testing.assert_allclose(result["placement"], PLACED)
    files = [saved(scene(*SIZE, seed), "JPEG") for seed in range(4)]  # each waits for the last
    results = await asyncio.gather(*(client.infer(name, x=each) for each in files))
    assert np.max([*map(levels_from_the_cpus, results, files)]) <= most_levels + 1e-3
    for kind, encoding in (("JPEG", "shm"), ("PNG", "tensors")):
        other = saved(scene(192, 96), kind)
        result = await client.infer(name, {"x": other}, encoding=encoding)
        assert levels_from_the_cpus(result, other).max() < 1e-3
        assert result["placement"].tolist() == [[2, 2, 0, -48, 192, 96]]
    for cut in (file[: len(file) // 2], file[: len(file) // 2] + file[-2:]):
        with pytest.raises(JobRefused, match="is truncated"):
            await client.infer(name, x=cut)


async def check_other_kinds_of_model(client):
    yuyv, depth16 = frame("yuyv"), frame("depth16")
    colour, depth = noise(yuyv), noise(depth16)
    seen, metres = reference(yuyv, colour, *COLOUR), reference(depth16, depth, *DEPTH)
    for steps, given in enumerate([(colour, depth), (seen, depth), (colour, metres)]):
        result = await client.infer("cameras", colour=given[0], depth=given[1])
        np.testing.assert_array_equal(result["seen"], seen)
        np.testing.assert_array_equal(result["metres"], metres)
        assert result["before"] == pytest.approx(steps * metres.sum(), rel=1e-5)
    assert result["colour.placement"][0, 4:].tolist() == [64, 36]
    assert result["depth.placement"][0, 4:].tolist() == [8, 6]

    boxes = np.array([[[3, 24, 48, 75]]], np.float32)
    result = await client.infer("boxes", x=noise(of(BGR)), boxes=boxes)
    np.testing.assert_allclose(result["back.boxes"], [[[20, 20, 320, 360]]], atol=1e-3)
    np.testing.assert_allclose(result["at"], PLACED)

    for name in ("warmed", "unwarmed"):
        for ids in ([7], [7, 8]):
            result = await client.infer(name, x=colour, ids=np.array(ids))
            assert result["bright"].tolist() == seen[seen > 128].tolist()
            assert (result["ids"].tolist(), result["placement"][0, 4]) == (ids, 64)
    parts = [part async for part in client.stream("stream", x=colour)]
    assert [part["sum"] for part in parts] == [seen.sum()]
    assert "on the CPU, before their jobs" in client.status.workloads["stream"].pictures["x"].note
