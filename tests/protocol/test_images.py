import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps
from pydantic import ValidationError

from schedd.config.image import ImageConfig
from schedd.config.shapes import InputConfig, signature_of
from schedd.errors import ScheddError
from schedd.protocol import image_encoding
from schedd.protocol.image_tables import with_pictures
from schedd.protocol.messages import BadInput
from tests.images import claiming, deep_png, opened, saved, scene

PICTURE = scene(40, 24)
PIXELS = np.asarray(PICTURE)
GREY = PICTURE.convert("L")
IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}


def signature(shape, dtype="uint8", **sizes):
    return signature_of({"x": InputConfig(dtype=dtype, shape=list(shape))}, sizes)


def decode(payload, shape=(24, 40, 3), dtype="uint8", **table):
    config = ImageConfig(**table) if table else None
    array = image_encoding.decode_request(payload, signature(shape, dtype), config).inputs["x"]
    assert (array.shape, array.dtype, array.flags.c_contiguous) == (shape, dtype, True)
    return array


def distance(one, other):
    return np.abs(np.asarray(one, float) - np.asarray(other, float))


@pytest.mark.parametrize(
    "expected",
    [
        PIXELS,
        PIXELS[None],
        PIXELS.transpose(2, 0, 1),
        PIXELS.transpose(2, 0, 1)[None, None],
        np.asarray(GREY),
        np.asarray(GREY)[None],
        np.asarray(GREY)[None, None],
        np.asarray(GREY)[None, :, :, None],
    ],
    ids=lambda array: str(array.shape),
)
def test_bytes_of_the_images_own_size_need_no_table(expected):
    np.testing.assert_array_equal(decode(saved(PICTURE), expected.shape), expected)


def test_mean_and_std_follow_the_models_channel_order():
    table = {"channels": "bgr", "scale": 1, "mean": [104, 117, 123], "std": 2}
    got = decode(saved(PICTURE), dtype="float16", **table)
    np.testing.assert_array_equal(got, (PIXELS[..., ::-1] - np.array([104, 117, 123])) / 2)


def test_a_scale_may_be_a_ratio():
    got = decode(saved(PICTURE), dtype="float32", scale="1/127.5", mean=1)
    np.testing.assert_allclose(got, PIXELS / 127.5 - 1, atol=1e-6)


@pytest.mark.parametrize(("layout", "axes"), [("nchw", (2, 0, 1)), ("nhwc", (0, 1, 2))])
def test_layout_settles_a_shape_that_reads_two_ways(layout, axes):
    tiny = scene(3, 3)
    got = decode(saved(tiny), (3, 3, 3), layout=layout)
    np.testing.assert_array_equal(got, np.asarray(tiny).transpose(axes))


@pytest.mark.parametrize("name", ["nearest", "box", "bilinear", "bicubic", "lanczos"])
def test_each_filter_is_pillows(name):
    expected = PICTURE.resize((9, 16), Image.Resampling[name.upper()])
    got = decode(saved(PICTURE), (16, 9, 3), resize="stretch", filter=name)
    np.testing.assert_array_equal(got, expected)


def test_a_letterbox_is_centred_and_filled():
    got = decode(saved(PICTURE), (20, 20, 3), resize="letterbox", fill=114)
    np.testing.assert_array_equal(got[4:16], PICTURE.resize((20, 12), Image.Resampling.BILINEAR))
    assert (got[:4] == 114).all() and (got[16:] == 114).all()


def test_a_crop_keeps_the_centre():
    np.testing.assert_array_equal(
        decode(saved(PICTURE), (24, 10, 3), resize="crop"), PIXELS[:, 15:25]
    )
    got = decode(saved(PICTURE), (12, 20, 3), resize="crop", crop_fraction=0.5)
    np.testing.assert_array_equal(got, PIXELS[6:18, 10:30])


@pytest.mark.parametrize("resize", ["stretch", "crop", "letterbox"])
@pytest.mark.parametrize("size", [(1, 1), (1, 16384), (16384, 1)])
def test_a_sliver_is_resized_too(resize, size):
    payload = saved(Image.new("RGB", size, (9, 9, 9)))
    assert decode(payload, (224, 224, 3), resize=resize).max() == 9


@pytest.mark.parametrize(
    ("name", "table"),
    [
        (
            "microsoft/resnet-50",
            {"resize": "crop", "crop_fraction": 0.875, "filter": "bicubic", **IMAGENET},
        ),
        ("google/vit-base-patch16-224", {"resize": "stretch", "mean": 0.5, "std": 0.5}),
    ],
)
def test_a_table_reproduces_a_models_own_preprocessing(name, table):
    from transformers import AutoImageProcessor

    processor = AutoImageProcessor.from_pretrained(name, backend="pil")
    for width, height in [(1920, 1080), (480, 641), (333, 101), (224, 224)]:
        noise = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)
        payload = saved(Image.blend(scene(width, height), Image.fromarray(noise), 0.3), "JPEG")
        expected = processor(opened(payload), return_tensors="np").pixel_values
        got = decode(payload, (1, 3, 224, 224), "float32", **table)
        levels = distance(got, expected) * np.reshape(table["std"], (-1, 1, 1)) * 255
        assert levels.max() < 1.01 and levels.mean() < 0.001


@pytest.mark.parametrize("resize", ["stretch", "crop", "letterbox"])
@pytest.mark.parametrize("orientation", [1, 6])
def test_a_draft_stays_close_and_is_only_made_on_request(resize, orientation):
    payload = saved(scene(1920, 1080), "JPEG", exif=exif(orientation))
    full = decode(payload, (96, 128, 3), resize=resize)
    upright = saved(ImageOps.exif_transpose(opened(payload)), compress_level=0)
    np.testing.assert_array_equal(full, decode(upright, (96, 128, 3), resize=resize))
    assert 0 < distance(full, decode(payload, (96, 128, 3), resize=resize, draft=True)).mean() < 1


@pytest.mark.parametrize(
    ("size", "filter"), [((641, 480), "bilinear"), ((640, 480), "nearest"), ((90, 90), "bilinear")]
)
def test_no_draft_is_made_that_would_shift_or_blur(size, filter):
    payload, table = saved(scene(*size), "JPEG"), {"resize": "stretch", "filter": filter}
    np.testing.assert_array_equal(decode(payload, **table, draft=True), decode(payload, **table))


def exif(orientation):
    tags = Image.Exif()
    tags[ExifTags.Base.Orientation] = orientation
    return tags


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
@pytest.mark.parametrize("orientation", range(10))
def test_an_image_is_turned_as_its_exif_says(kind, orientation):
    payload = saved(PICTURE, kind, exif=exif(orientation))
    upright = np.asarray(ImageOps.exif_transpose(opened(payload)))
    assert upright.shape == ((40, 24, 3) if 5 <= orientation <= 8 else (24, 40, 3))
    np.testing.assert_array_equal(decode(payload, upright.shape), upright)


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_unreadable_exif_is_passed_over(kind):
    payload = saved(PICTURE, kind, exif=b"Exif\0\0nonsense", dpi=(72, 72))
    np.testing.assert_array_equal(decode(payload), decode(saved(PICTURE, kind)))


def translucent(image):
    image = image.copy()
    image.putalpha(100)
    return image


@pytest.mark.parametrize(
    ("payload", "clean", "tolerance"),
    [
        pytest.param(saved(GREY), GREY, 0, id="grey"),
        pytest.param(saved(translucent(GREY)), GREY, 0, id="grey with alpha"),
        pytest.param(saved(translucent(PICTURE)), PICTURE, 0, id="RGBA"),
        pytest.param(saved(GREY.convert("1")), GREY.convert("1"), 0, id="1 bit"),
        pytest.param(saved(PICTURE.quantize()), PICTURE.quantize(), 0, id="palette"),
        pytest.param(
            saved(PICTURE.quantize(), transparency=bytes(range(200))),
            PICTURE.quantize(),
            0,
            id="palette with alpha",
        ),
        pytest.param(saved(PICTURE, save_all=True, append_images=[GREY]), PICTURE, 0, id="APNG"),
        pytest.param(saved(PICTURE) + bytes(99), PICTURE, 0, id="padded PNG"),
        pytest.param(saved(GREY, "JPEG", quality=100), GREY, 1, id="grey JPEG"),
        pytest.param(saved(PICTURE.convert("CMYK"), "JPEG", quality=100), PICTURE, 2, id="CMYK"),
        pytest.param(
            saved(PICTURE, "JPEG", progressive=True) + bytes(99),
            opened(saved(PICTURE, "JPEG")),
            0,
            id="progressive and padded JPEG",
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:Palette images")
def test_every_kind_of_file_gives_what_a_clean_one_does(payload, clean, tolerance):
    for shape in [(12, 20, 3), (12, 20, 1)]:
        expected = decode(saved(clean.convert("RGB")), shape, resize="stretch")
        assert distance(decode(payload, shape, resize="stretch"), expected).max() <= tolerance


def test_a_depth_image_keeps_its_16_bits():
    depth = np.random.default_rng(0).integers(0, 2**16, (24, 40), np.uint16)
    payload = saved(Image.fromarray(depth))
    np.testing.assert_array_equal(decode(payload, (24, 40), "uint16"), depth)
    table = {"bits": 16, "scale": 0.001, "resize": "letterbox", "filter": "nearest", "fill": 7}
    metres = decode(payload, (14, 20), "float32", **table)
    np.testing.assert_allclose(metres[1:13], depth[1::2, 1::2] / 1000, rtol=1e-6)
    np.testing.assert_allclose(metres[0], 0.007, rtol=1e-6)
    with pytest.raises(BadInput, match="expected a 16-bit greyscale PNG"):
        decode(saved(GREY), (24, 40), "uint16")


@pytest.mark.parametrize("dtype", ["int32", "uint32", "int64", "uint64"])
@pytest.mark.parametrize("channels", [1, 3])
def test_a_wide_integer_gets_the_files_own_values(dtype, channels):
    for value, kind in ((1000, np.uint16), (65535, np.uint16), (200, np.uint8)):
        payload = saved(Image.fromarray(np.full((24, 40), value, kind)))
        assert (decode(payload, (channels, 24, 40), dtype) == value).all()


@pytest.mark.parametrize(
    ("samples", "channels", "dtype", "table"),
    [
        *((1, 1, dtype, {}) for dtype in ("uint8", "int16")),
        *((samples, 3, dtype, {}) for samples in (2, 3, 4) for dtype in ("uint8", "int32")),
        (2, 1, "int32", {}),
        (1, 1, "float32", {"scale": 0.001}),
        (1, 3, "float16", {"scale": 1}),
        (3, 3, "float32", {"scale": 1}),
    ],
)
def test_16_bits_are_cut_to_8_only_on_request(samples, channels, dtype, table):
    payload, shape = deep_png(np.full((24, 40, samples), 1000)), (channels, 24, 40)
    with pytest.raises(BadInput, match=r"16-bit PNG.*add image\.bits = 8"):
        decode(payload, shape, dtype, **table)
    got = decode(payload, shape, dtype, bits=8, **table)
    np.testing.assert_allclose(got, 3 * table.get("scale", 1))


@pytest.mark.parametrize("table", [{"scale": "1/255"}, {"mean": 0}])
@pytest.mark.parametrize(("samples", "channels"), [(1, 1), (1, 3), (3, 3)])
def test_from_0_to_1_means_the_same_at_16_bits(table, samples, channels):
    payload = deep_png(np.full((24, 40, samples), 1000))
    got = decode(payload, (channels, 20, 20), "float32", resize="letterbox", fill=51, **table)
    np.testing.assert_allclose(got[:, 4:16], 1000 / 65535, atol=1e-7 if samples == 1 else 1 / 255)
    np.testing.assert_allclose(got[:, :4], 0.2, rtol=1e-6)


@pytest.mark.parametrize("resize", ["stretch", "crop", "letterbox"])
@pytest.mark.parametrize(
    ("dtype", "table"), [("uint16", {}), ("int32", {}), ("float32", {"bits": 16, "scale": 1})]
)
def test_resizing_makes_up_no_depth(resize, dtype, table):
    depths = [0, 1000, 60000]
    payload = deep_png(np.random.default_rng(0).choice(depths, (24, 40, 1)))
    assert np.unique(decode(payload, (17, 19), dtype, resize=resize, **table)).tolist() == depths


@pytest.mark.parametrize("name", ["box", "bilinear", "bicubic", "lanczos"])
def test_a_filter_that_is_named_works_on_all_16_bits(name):
    depth = np.random.default_rng(0).integers(20000, 40000, (24, 40, 1))
    exact = Image.fromarray(np.float32(depth[..., 0])).resize(
        (19, 17), Image.Resampling[name.upper()]
    )
    got = decode(deep_png(depth), (17, 19), "uint16", resize="stretch", filter=name)
    assert distance(got, exact).max() < 1.5


@pytest.mark.parametrize(
    ("size", "shape"),
    [
        ((16, 32), (1, 3, 32, 16)),
        ((16, 16), (1, 3, 16, 16)),
        ((300, 300), (1, 3, 32, 32)),
        ((300, 140), (1, 3, 16, 32)),
    ],
)
def test_among_varying_sizes_the_most_alike_is_taken(size, shape):
    varying = signature(["n", 3, "h", "w"], n=[1, 4], h=[16, 32], w=[16, 32])
    config = ImageConfig(resize="stretch")
    request = image_encoding.decode_request(saved(scene(*size)), varying, config)
    assert request.inputs["x"].shape == varying.variants()[request.variant]["x"].shape == shape


@pytest.mark.parametrize(
    ("shape", "dtype", "words"),
    [
        ((1, 32, 32, 3), "uint8", "40 wide and 24 high: send that size, or add image.resize"),
        ((1, 3, 24, 40), "float32", 'add image.scale = "1/255"'),
        ((3, 24, 3), "uint8", "add image.layout"),
        ((1, 8), "float32", "not one image"),
        ((2, 24, 40, 3), "uint8", "not one image"),
        ((24, 40, 4), "uint8", "not one image"),
        ((24, 40, 3), "int8", "cannot hold 8-bit pixels"),
    ],
)
def test_nothing_is_guessed(shape, dtype, words):
    with pytest.raises(BadInput, match=words):
        decode(saved(PICTURE), shape, dtype)
    with_pictures(signature(shape, dtype), None)  # it may never be sent an image


@pytest.mark.parametrize(
    ("shape", "dtype", "table", "words"),
    [
        ((3, 8, 8), "float32", {"resize": "crop"}, "add image.scale"),
        ((3, 8, 8), "uint8", IMAGENET, "remove image.scale, mean and std"),
        ((1, 8, 8), "float32", IMAGENET, "image.mean cannot have 3 values"),
        ((3, 8, 8), "float32", {"std": []}, "image.std cannot have 0 values"),
        ((3, 8, 8), "uint8", {"layout": "nhwc"}, "not one image of 1 or 3 channels in nhwc"),
        ((3, 8, 8), "uint16", {}, "set image.bits = 8"),
        ((3, 8, 8), "float16", {"scale": 1000}, "too narrow"),
    ],
)
def test_a_table_that_does_not_suit_the_model_is_refused_at_load(shape, dtype, table, words):
    with pytest.raises(ScheddError, match=words):
        with_pictures(signature(shape, dtype), ImageConfig(**table))


def test_an_image_cannot_fill_two_inputs():
    each = InputConfig(dtype="uint8", shape=[8, 8, 3])
    stereo = signature_of({"left": each, "right": each}, {})
    with pytest.raises(BadInput, match="an image fills one input"):
        image_encoding.decode_request(saved(scene(8, 8)), stereo, None)


ROBOT = signature_of(
    {
        "front": InputConfig(dtype="float32", shape=[3, 8, 8]),
        "wrist": InputConfig(dtype="float32", shape=[6, 6, 3]),
        "state": InputConfig(dtype="float32", shape=[7]),
    },
    {},
)


def test_an_input_keeps_the_keys_of_the_table_that_it_does_not_change():
    common = {"scale": 1, "mean": 120, "resize": "crop", "crop_fraction": 0.5}
    config = ImageConfig(**common, inputs={"wrist": {"resize": "stretch", "std": 60}})
    config = ImageConfig.model_validate_json(config.model_dump_json(exclude_unset=True))
    with_pictures(ROBOT, config)
    front, wrist = (
        image_encoding.to_inputs(name, saved(PICTURE), ROBOT, config)[name]
        for name in ("front", "wrist")
    )
    np.testing.assert_array_equal(front, decode(saved(PICTURE), (3, 8, 8), "float32", **common))
    stretched = np.float32(PICTURE.resize((6, 6), Image.Resampling.BILINEAR))
    np.testing.assert_allclose(wrist, (stretched - 120) / 60, atol=1e-6)


@pytest.mark.parametrize(
    ("table", "words"),
    [
        ({"scale": 1, "inputs": {"wirst": {}}}, "image.inputs.wirst: .* did you mean 'wrist'"),
        ({"scale": 1, "inputs": {"state": {}}}, "'state' is .* not one image"),
        ({"inputs": {"front": {"scale": 1}, "wrist": {}}}, "'wrist' is .* add image.scale"),
        ({"resize": "crop"}, "'front' is .* add image.scale"),
    ],
)
def test_a_table_for_several_inputs_is_checked_at_load(table, words):
    with pytest.raises(ScheddError, match=words):
        with_pictures(ROBOT, ImageConfig(**table))


@pytest.mark.parametrize("most", [300, 2000])
@pytest.mark.parametrize("shape", [["h", "w", 3], ["n", 3, "h", "w"]])
def test_within_a_range_a_picture_keeps_its_own_size(shape, most):
    sizes = {label: {"min": 0, "max": most} for label in shape if label != 3}
    ranged = signature(shape, **sizes)
    for size in [(1, 1), (3, 3), (3, 50), (most, 7), (123, 45)]:
        request = image_encoding.decode_request(saved(picture := scene(*size)), ranged, None)
        got = request.inputs["x"]
        assert got.shape == ranged.variant(request.variant)["x"].shape
        pixels = got if len(shape) == 3 else got[0].transpose(1, 2, 0)
        np.testing.assert_array_equal(pixels, picture)
    wide = saved(scene(2 * most, 40))
    with pytest.raises(BadInput, match="send that size"):
        image_encoding.decode_request(wide, ranged, None)
    shrunk = image_encoding.to_inputs("x", wide, ranged, ImageConfig(resize="stretch"))["x"]
    assert sorted(shrunk.shape)[-2:] == [20, most]


@pytest.mark.parametrize(
    ("table", "words"),
    [
        ({"mean": [123.7, 116.3, 103.5]}, "add scale = 1"),
        ({"std": 0}, "greater than 0"),
        ({"scale": "1/0"}, "is not a scale"),
        ({"resize": "stretch", "fill": 114}, 'fill goes with resize = "letterbox"'),
        ({"crop_fraction": 0.9}, 'crop_fraction goes with resize = "crop"'),
    ],
)
def test_a_table_that_would_mislead_is_refused(table, words):
    with pytest.raises(ValidationError, match=words):
        ImageConfig(**table)


@pytest.mark.parametrize("kind", ["GIF", "BMP", "TIFF", "WEBP", "EPS", "PPM"])
def test_only_jpeg_and_png_are_read(kind):
    with pytest.raises(BadInput, match="expected a JPEG or PNG"):
        decode(saved(PICTURE, kind))


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
@pytest.mark.parametrize("size", [(65000, 65000), (6000, 6000), (1, 20000)])
def test_the_pixel_limit_is_checked_from_the_header(kind, size):
    with pytest.raises(BadInput, match=f"at most .* got (an image of {size[0]} x|a larger image)"):
        decode(claiming(kind, *size), resize="stretch")


@pytest.mark.parametrize(
    "payload",
    [saved(PICTURE), saved(PICTURE, "JPEG"), saved(PICTURE, "JPEG", progressive=True)],
    ids=["PNG", "JPEG", "progressive"],
)
def test_a_file_cut_anywhere_is_named_as_truncated(payload):
    for length in range(8, len(payload) - 4):
        with pytest.raises(BadInput, match=f"of {length} bytes is truncated"):
            decode(payload[:length])


def test_a_png_with_a_changed_byte_is_named_as_damaged():
    payload = bytearray(saved(PICTURE, compress_level=0))
    payload[len(payload) // 2] ^= 1
    with pytest.raises(BadInput, match=r"is damaged: .*checksum"):
        decode(bytes(payload))


@pytest.mark.parametrize("options", [{}, {"optimize": True}, {"restart_marker_rows": 1}])
def test_a_jpeg_that_lost_packets_but_kept_its_end_is_not_painted_grey(options):
    payload = saved(scene(320, 240), "JPEG", **options)
    np.testing.assert_array_equal(decode(payload, (240, 320, 3)), opened(payload))
    with pytest.raises(BadInput, match="is truncated"):
        decode(payload[:2000] + payload[3024:], (240, 320, 3))
