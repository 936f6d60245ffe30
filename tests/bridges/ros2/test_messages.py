"""Messages to tensors and back. Plain objects stand in for them, and for `vision_msgs`."""

import array
import sys
from types import SimpleNamespace as Message

import numpy as np
import pytest

from schedd.bridges.ros2 import inputs, outputs
from schedd.bridges.ros2.config import Input, Output
from schedd.bridges.ros2.values import Misfit
from schedd.errors import ScheddError
from schedd.signature import Signature, Size
from schedd.tensors import Frame, TensorSpec

RGBA = np.random.default_rng(0).integers(256, size=(5, 6, 4), dtype=np.uint8)
RGB, GREY = RGBA[..., :3], RGBA[..., 0]
DEEP = RGB.astype(np.uint16) * 200


def read(message, kind, dtype, shape, sizes={}, frames=(), **keys):  # noqa: B006
    signature = Signature({"x": TensorSpec(dtype, tuple(shape))}, sizes)
    source = Input("/t", kind, **keys)
    return inputs.read(
        message, source, "x", signature, lambda s: np.zeros(s.shape, s.dtype), frames
    )


def image(pixels, encoding, padding=0, big=False, **changes):
    pixels = pixels.astype(pixels.dtype.newbyteorder(">" if big else "<"))
    rows = [row.tobytes() + b"\xee" * padding for row in pixels]
    fields = {"height": len(rows), "width": pixels.shape[1], "step": len(rows[0]), **changes}
    data = array.array("B", b"".join(rows))
    return Message(encoding=encoding, is_bigendian=big, data=data, **fields)


def multi(data, *dims, offset=0):
    dim = [Message(size=size, stride=stride) for size, stride in dims]
    return Message(data=data, layout=Message(dim=dim, data_offset=offset))


@pytest.mark.parametrize(("padding", "big"), [(0, False), (3, True)])
@pytest.mark.parametrize(
    ("encoding", "pixels", "channels", "expected"),
    [
        ("rgb8", RGB, "rgb", RGB),
        ("rgb8", RGB, "bgr", RGB[None, ..., ::-1]),
        ("bgr8", RGB[..., ::-1], "rgb", RGB.transpose(2, 0, 1)[None]),
        ("rgba8", RGBA, "rgb", RGB),
        ("bgra8", RGBA[..., [2, 1, 0, 3]], "rgb", RGBA),
        ("bgr16", DEEP[..., ::-1], "rgb", DEEP),
        ("8UC3", RGB, "bgr", RGB),
        ("mono8", GREY, "rgb", GREY),
        ("mono8", GREY, "rgb", np.stack([GREY] * 3)),
        ("mono16", DEEP[..., 0], "rgb", DEEP[..., :1]),
        ("32FC1", GREY / np.float32(7), "rgb", (GREY / np.float32(7))[None, None]),
        ("16SC2", -DEEP[..., :2].astype("i2"), "rgb", -DEEP[..., :2].astype("i2")),
    ],
)
def test_a_frame_becomes_its_input(encoding, pixels, channels, expected, padding, big):
    message = image(pixels, encoding, padding, big)
    tensor = read(message, "Image", expected.dtype.name, expected.shape, channels=channels)
    np.testing.assert_array_equal(tensor, expected, strict=True)


@pytest.mark.parametrize(
    ("padding", "declared", "big"), [(0, 0, False), (2, 2, True), (3, 0, True), (0, 4, False)]
)
@pytest.mark.parametrize(
    ("encoding", "kind", "pixels", "height"),
    [
        ("bgr8", "bgr", RGB, 5),
        ("yuv422", "uyvy", RGB[..., :2], 5),
        ("yuv422_yuy2", "yuyv", RGB[..., :2], 5),
        ("nv12", "nv12", GREY[:3], 2),
        ("16UC1", "depth16", DEEP[..., 0], 5),
    ],
)
def test_a_declared_frame_stays_as_it_is(encoding, kind, pixels, height, padding, declared, big):
    spec = Frame(kind, 6, height, pixels[0].nbytes + declared).spec
    frames = [Frame("rgb", 6, height, 18).spec, Frame(kind, 6, 8, 24).spec, spec]
    message = image(pixels, encoding, padding, big, height=height)
    frame = read(message, "Image", "float32", (3, 2, 2), frames=frames)
    assert (frame.dtype, frame.shape) == (spec.dtype, spec.shape)
    rows = pixels.reshape(len(pixels), -1)
    np.testing.assert_array_equal(frame.reshape(len(rows), -1)[:, : rows.shape[1]], rows)
    message.data.pop()
    with pytest.raises(Misfit, match="contradicts itself"):
        read(message, "Image", "float32", (3, 2, 2), frames=frames)


def test_a_frame_keeps_its_own_size_within_a_range():
    sizes = {side: Size.between(1, 999, [("x", axis)]) for axis, side in enumerate("hw")}
    tensor = read(image(RGB, "rgb8"), "Image", "uint8", (999, 999, 3), sizes)
    np.testing.assert_array_equal(tensor, RGB)


@pytest.mark.parametrize(
    ("message", "dtype", "shape", "why"),
    [
        (image(RGB, "rgb8"), "float32", (5, 6, 3), 'add { format = "rgb", width = 6, height = 5 }'),
        (image(RGB, "rgb8"), "uint8", (6, 5, 3), "6 wide and 5 high"),
        (image(RGB, "rgb8"), "uint8", (5, 6), "got a rgb8 frame"),
        (image(GREY, "bayer_rggb8"), "uint8", (5, 6), "image_proc"),
        (image(RGB, "rgb8", step=0), "uint8", (5, 6, 3), "a step of 0"),
        (image(RGB, "rgb8", height=2**31), "uint8", (5, 6, 3), "contradicts itself"),
        (image(RGB, "rgb8"), "string", (), "got the type Image"),
    ],
)
def test_a_frame_that_does_not_fit_is_refused(message, dtype, shape, why):
    with pytest.raises(Misfit, match=why):
        read(message, "Image", dtype, shape)


def test_compressed_depth_loses_its_header_unless_it_is_quantised():
    def content(format):
        message = Message(format=format, data=array.array("B", bytes(12) + b"PNG"))
        return read(message, "CompressedImage", "uint16", (5, 6))

    assert content("16UC1; compressedDepth png") == b"PNG"
    with pytest.raises(Misfit, match="16UC1 PNG"):
        content("32FC1; compressedDepth png")


@pytest.mark.parametrize(
    "message",
    [
        multi([1, 2, 3, 4]),
        multi([1, 2, 3, 4], (2, 0), (2, 0)),
        multi([9, 1, 2, 3, 4], (2, 4), (2, 2), offset=1),
        multi([1, 2, 9, 3, 4, 9], (2, 6), (2, 3)),
    ],
)
def test_an_array_follows_its_layout(message):
    assert read(message, "Float64MultiArray", "int8", (1, 2, 2)).tolist() == [[[1, 2], [3, 4]]]


@pytest.mark.parametrize(
    ("message", "dtype", "why"),
    [
        (multi([1, 2, 3]), "float32", r"got the shape \[3\]"),
        (multi(range(6), (3, 6), (2, 2)), "float32", r"got the shape \[3, 2\]"),
        (multi(range(5), (2, 6), (3, 3)), "float32", "does not describe its 5 values"),
        (multi(range(7), (2, 6), (3, 3)), "float32", "does not describe"),
        (multi([0], *[(1, 1)] * 99), "float32", "does not describe"),
        (multi([0.5] * 6), "int64", "int64 cannot hold 0.5"),
        (multi([-1] * 6), "uint64", "uint64 cannot hold -1"),
        (multi([1e39] * 6), "float32", "float32 cannot hold"),
    ],
)
def test_an_array_that_would_change_is_refused(message, dtype, why):
    with pytest.raises(Misfit, match=why):
        read(message, "Float64MultiArray", dtype, (2, 3))


def stand_in(**fields):
    """Like a generated message, it takes no other field, and no value of another type."""

    class Strict:
        def __init__(self):
            vars(self).update({name: make() for name, make in fields.items()})

        def __setattr__(self, name, value):
            assert type(value) is type(getattr(self, name))
            vars(self)[name] = value

    return Strict


def typed(code):
    return lambda: array.array(code)


BOX = stand_in(center=stand_in(position=stand_in(x=float, y=float)), size_x=float, size_y=float)
SIZES = dict.fromkeys(["height", "width", "step", "is_bigendian"], int)
MSGS = Message(
    Image=stand_in(header=str, encoding=str, data=typed("B"), **SIZES),
    JointState=stand_in(header=str, name=list, position=typed("d"), effort=typed("d")),
    String=stand_in(data=str),
    Detection2DArray=stand_in(header=str, detections=list),
    Detection2D=stand_in(header=str, results=list, bbox=BOX),
    ObjectHypothesisWithPose=stand_in(hypothesis=stand_in(class_id=str, score=float)),
)


def write(values, kind, others={}, **keys):  # noqa: B006
    return outputs.write({"y": values, **others}, "y", Output("/t", kind, **keys), "header", MSGS)


@pytest.mark.parametrize(
    ("values", "encoding", "pixels"),
    [
        (RGB[None], "rgb8", RGB),
        (DEEP.transpose(2, 0, 1), "16UC3", DEEP),
        (GREY[None, None] > 99, "mono8", GREY > 99),
        (GREY.astype("i8"), "32SC1", GREY.astype("i4")),
        (np.ones((1, 7), "f2"), "32FC1", np.ones((1, 7), "f4")),
    ],
)
def test_an_array_goes_out_as_an_image(values, encoding, pixels):
    out = write(values, "Image")
    assert (out.encoding, out.height, out.width) == (encoding, *pixels.shape[:2])
    assert (out.data.tobytes(), out.step) == (pixels.tobytes(), pixels[0].nbytes)


def test_joint_fields_lie_end_to_end():
    keys = {"joints": ("a", "b"), "fields": ("effort", "position")}
    out = write(np.float32([[1, 2, 3, 4]]), "JointState", **keys)
    assert (out.name, [*out.effort], [*out.position]) == (["a", "b"], [1, 2], [3, 4])


def found(message):
    assert {message.header, *(each.header for each in message.detections)} == {"header"}
    return [
        (
            *vars(each.results[0].hypothesis).values(),
            *vars(each.bbox.center.position).values(),
            each.bbox.size_x,
            each.bbox.size_y,
        )
        for each in message.detections
    ]


def test_detections_are_filtered_named_and_put_in_the_frames_pixels():
    rows = np.float32([[[10, 150, 30, 160, 0.5, 1], [0, 0, 9, 9, 0.1, 0], [0] * 6]])
    keys = {"labels": ("cat", "dog"), "min_score": 0.25, "offset": (0, 140), "scale": (3, 2)}
    assert found(write(rows, "Detection2DArray", **keys)) == [("dog", 0.5, 60, 30, 60, 20)]
    placed = {"at": np.float32([[3, 2, 0, -280, 1920, 720]])}
    out = write(rows, "Detection2DArray", placed, min_score=0.25, placement="at")
    assert found(out) == [("1", 0.5, 60, 30, 60, 20)]
    assert found(write(rows[:, :0], "Detection2DArray")) == []


@pytest.mark.parametrize(("box_format", "centre"), [("xywh", (12, 23)), ("cxcywh", (10, 20))])
def test_scores_and_classes_may_be_outputs_of_their_own(box_format, centre):
    others = {"s": np.float32([[0.5]]), "c": np.int64([[7]])}
    keys = {"scores": "s", "classes": "c", "box_format": box_format}
    out = write(np.float32([[[10, 20, 4, 6]]]), "Detection2DArray", others, **keys)
    assert found(out) == [("7", 0.5, *centre, 4, 6)]


@pytest.mark.parametrize(
    ("values", "kind", "keys", "why"),
    [
        (np.zeros((2, 3, 5, 5)), "Image", {}, "expected one image"),
        (np.zeros((8, 2)), "JointState", {"joints": ("a", "b")}, "expected 2 values"),
        ("text", "Image", {}, "cannot hold text"),
        (np.zeros(1), "String", {}, "cannot hold numbers"),
        (np.array(["a", "b"], object), "String", {}, "one text"),
        ("a\0b", "String", {}, "NUL"),
        (np.ones((1, 84, 99)), "Detection2DArray", {}, r"got y: \[1, 84, 99\]"),
        (np.ones((1, 6)), "Detection2DArray", {"labels": ("only",)}, "got the class 1"),
    ],
)
def test_a_result_that_its_message_cannot_hold_is_refused(values, kind, keys, why):
    with pytest.raises(Misfit, match=why):
        write(values, kind, **keys)


def test_a_missing_package_is_named(monkeypatch):
    monkeypatch.setenv("ROS_DISTRO", "jazzy")
    monkeypatch.setitem(sys.modules, "vision_msgs.msg", None)
    with pytest.raises(ScheddError, match="sudo apt install ros-jazzy-vision-msgs"):
        outputs.messages_of("Detection2DArray")
