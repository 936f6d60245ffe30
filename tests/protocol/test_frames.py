"""Declared frames: what their bytes mean, which jobs are taken for them, and wrong tables."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image
from pydantic import ValidationError

from schedd.config.image import ImageConfig
from schedd.errors import ScheddError
from schedd.example import Example
from schedd.protocol import image_encoding, image_jpeg, tensors_encoding
from schedd.protocol.image_frames import RawFrame, filmed
from schedd.protocol.image_tables import with_pictures
from schedd.protocol.inputs import NeedsCodec
from schedd.protocol.messages import BadInput, Options
from schedd.samples import Samples
from schedd.signature import Signature, Size
from schedd.tensors import TensorSpec
from tests.frames import IMAGENET, declared, frame, noise, reference, without_tables
from tests.images import opened, saved, scene

PICTURE = scene(64, 36)
JPEG = saved(PICTURE, "JPEG")
X = TensorSpec("uint8", (1, 8, 8, 3))
CAMERA = with_pictures(
    Signature({"x": X}), ImageConfig(resize="stretch", frames=[declared("nv12"), declared("jpeg")])
)


def pixels(of, data):
    return np.asarray(RawFrame(of, np.array(data, np.uint8)).decode("RGB"))


@pytest.mark.parametrize(
    ("keys", "red", "blue", "white"),
    [  # the colour bars of each standard, as Y, U and V
        ({}, (81, 90, 240), (41, 240, 110), 235),
        ({"matrix": "bt709"}, (63, 102, 240), (32, 240, 118), 235),
        ({"full_range": True}, (76, 85, 255), (29, 255, 107), 255),
    ],
)
def test_yuv_has_its_standards_colours(keys, red, blue, white):
    (y1, u1, v1), (y2, u2, v2), pad = red, blue, [99, 99]
    luma = [y1, y1, y2, y2, white, white]
    laid_out = {
        "nv12": [luma + pad, luma + pad, [u1, v1, u2, v2, 128, 128, *pad]],
        "yuyv": [[y1, u1, y1, v1, y2, u2, y2, v2, white, 128, white, 128, *pad]] * 2,
        "uyvy": [[u1, y1, v1, y1, u2, y2, v2, y2, 128, white, 128, white, *pad]] * 2,
    }
    expected = np.repeat([[[255, 0, 0], [0, 0, 255], [255] * 3]] * 2, 2, 1)
    for kind, rows in laid_out.items():
        of = frame(kind, 6, 2, stride=len(rows[0]), **keys)
        assert of.spec.shape == np.shape(rows)
        np.testing.assert_allclose(pixels(of, rows), expected, atol=1.01)


@pytest.mark.parametrize("resize", ["stretch", "crop", "letterbox"])
def test_a_frame_becomes_what_its_png_does(resize):
    table, rgb, shape = IMAGENET | {"resize": resize}, np.asarray(PICTURE), (1, 3, 20, 20)
    signature = Signature({"x": TensorSpec("float32", shape)})
    expected = image_encoding.to_inputs("x", saved(PICTURE), signature, ImageConfig(**table))["x"]
    padded = np.pad(rgb.reshape(36, -1), ((0, 0), (0, 8)))
    for of, data in [
        (frame("rgb", stride=200), padded),
        (frame("bgr"), rgb[..., ::-1]),
        (frame("bgra"), np.dstack([rgb[..., ::-1], rgb[..., 0]])),
    ]:
        np.testing.assert_array_equal(reference(of, data, "float32", shape, table), expected)


def test_an_example_is_filmed_in_each_format():
    for of in (frame("bgra"), frame("nv12", stride=70), frame("uyvy", matrix="bt709")):
        gap = np.abs(pixels(of, filmed(of, saved(PICTURE))) - np.asarray(PICTURE, int))
        assert gap.mean() < 8
    of = frame("jpeg", 320, 240, max_bytes=30_000)
    assert 25_000 < len(file := image_jpeg.stored_in(filmed(of)).tobytes()) <= 30_000
    assert opened(file).size == (320, 240)


def request(signature=CAMERA, **inputs):
    """As the daemon's loop decodes it."""
    payload = tensors_encoding.encode_request(inputs, Options())
    made = tensors_encoding.decode_request(payload, signature)
    return made.inputs, signature.variant(made.variant)


def test_each_variant_is_found_by_its_inputs():
    inputs = {"a": X, "b": X, "ids": TensorSpec("int64", (3,))}
    table = ImageConfig(resize="crop", frames=[declared("rgb"), declared("jpeg")])
    both = with_pictures(Signature(inputs, {"n": Size((3, 2), (("ids", 0),))}), table)
    assert both.placements == ["a.placement", "b.placement"]
    assert [both.variant_of(each) for each in both.variants()] == list(range(18))


def test_a_job_gives_a_frame_or_the_tensor_itself():
    _, specs = request(x=noise(frame("nv12")))
    assert specs == {"x": frame("nv12").spec}
    inputs, specs = request(x=np.zeros(X.shape, np.uint8))
    assert (specs["x"], inputs["placement"].tolist()) == (X, [[1, 1, 0, 0, 8, 8]])
    with pytest.raises(BadInput, match=r"uint8\[1, 8, 8, 3\] or nv12 as uint8\[54, 64\], got"):
        request(x=noise(frame("rgb")))
    with pytest.raises(BadInput, match="expected no 'placement', as 'x' is a frame"):
        request(x=noise(frame("nv12")), placement=np.zeros((1, 6), np.float32))
    with pytest.raises(BadInput, match="got uint8"):  # it would skip the check of its header
        request(x=filmed(frame("jpeg")))


def turned(orientation, byte_order="<"):
    exif = Image.Exif()
    exif.endian, exif[ExifTags.Base.Orientation] = byte_order, orientation
    return saved(PICTURE, "JPEG", exif=exif)


def test_a_declared_jpeg_is_left_to_its_job():
    for file in [
        JPEG,
        JPEG + bytes(100),
        without_tables(JPEG),
        turned(1),
        turned(1, ">"),
        saved(PICTURE, "JPEG", subsampling="4:2:2", restart_marker_rows=1, comment="left"),
        saved(PICTURE.convert("L"), "JPEG"),
    ]:
        inputs, specs = request(x=file)
        assert (bytes(image_jpeg.stored_in(inputs["x"])), specs) == (
            file,
            {"x": frame("jpeg").spec},
        )


def test_any_other_file_is_left_to_the_codec_process():
    for file in [
        saved(PICTURE),
        JPEG[:-40],
        JPEG + bytes(2**16),
        saved(scene(36, 64), "JPEG"),
        turned(3),
        turned(2, ">"),
        saved(PICTURE, "JPEG", xmp=b'<x tiff:Orientation="3"/>'),
        saved(PICTURE, "JPEG", progressive=True),
        saved(PICTURE, "JPEG", keep_rgb=True),
        saved(PICTURE.convert("CMYK"), "JPEG"),
    ]:
        with pytest.raises(NeedsCodec):
            request(x=file)


@settings(max_examples=150, derandomize=True)
@given(st.integers(0, 700), st.binary(max_size=4), st.integers(0, 700))
def test_no_header_trips_the_check(at, others, length):
    file = (JPEG[:at] + others + JPEG[at + len(others) :])[: length + 100]
    assert (header := image_jpeg.read_header(file)) is None or header.scan < len(file)


@pytest.mark.parametrize(
    ("frames", "words"),
    [
        (declared("nv12", 64, 35), "the height of nv12 is always even"),
        (declared("yuyv", 63), "the width of yuyv is always even"),
        (declared("rgb", stride=64), "stride is in bytes, .* takes 192"),
        (declared("depth16", stride=129), "an even number"),
        (declared("rgb", matrix="bt709"), "matrix is not for rgb"),
        (declared("jpeg", stride=200), "stride is not for jpeg"),
        (declared("jpeg", max_bytes=100), "max_bytes is too few"),
        (declared("rgb", 9000, 9000), "at most 33554432 pixels"),
        ([declared("rgb"), declared("bgr")], "rgb and bgr of 64 x 36 would come in the same shape"),
    ],
)
def test_a_frame_that_cannot_be_is_refused(frames, words):
    with pytest.raises(ValidationError, match=words):
        ImageConfig(frames=frames)


@pytest.mark.parametrize(
    ("spec", "sizes", "table", "words"),
    [
        (X, {}, {"frames": declared("rgb")}, "rgb of 64 x 36: add image.resize"),
        (X, {}, {"frames": declared("depth16", 8, 8)}, "read at 8 bits"),
        (TensorSpec("uint16", (8, 8)), {}, {"frames": declared("grey", 8, 8)}, "read at 16 bits"),
        (TensorSpec("uint8", (8, 8, 3)), {}, {"frames": declared("bgr", 8, 8)}, "told apart"),
        (X, {"h": Size((8, 4), (("x", 1),))}, {"frames": declared("rgb", 8, 8)}, "fixed shape"),
    ],
)
def test_a_frame_that_does_not_suit_its_input_is_refused(spec, sizes, table, words):
    with pytest.raises(ScheddError, match=words):
        with_pictures(Signature({"x": spec}, sizes), ImageConfig(**table))


def test_frames_that_no_input_takes_are_refused():
    inputs = {"colour": X, "depth": TensorSpec("uint16", (8, 8))}
    table = {"frames": declared("rgb"), "inputs": {"depth": {"frames": declared("depth16", 8, 8)}}}
    with pytest.raises(ScheddError, match=r"'colour' .* add image\.resize"):
        with_pictures(Signature(inputs), ImageConfig(**table))


def test_a_trials_frame_shows_the_example(tmp_path):
    (tmp_path / "seen.png").write_bytes(saved(PICTURE))
    samples = Samples(Example("seen.png", str(tmp_path), {"resize": "stretch"}))
    samples.settle(CAMERA, streams=False)
    of = frame("nv12")
    np.testing.assert_array_equal(samples.get(CAMERA.variant(1))["x"], filmed(of, saved(PICTURE)))
