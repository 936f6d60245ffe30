"""The built-in steps, against ONNX Runtime's operators and against pictures."""

import io
import itertools

import numpy as np
import pytest
import torch
from PIL import Image

from schedd.config import builtins as args
from schedd.config.image import ImageConfig
from schedd.errors import ScheddError
from schedd.protocol import image_encoding
from schedd.protocol.image_tables import with_pictures
from schedd.runtimes import builtin
from schedd.signature import Signature
from schedd.tensors import TensorSpec
from tests.onnx_text import own_answer, write

NMS = """(float[b,n,4] boxes, float[b,c,n] scores, int64 most, float iou, float least)
    => (int64[k,3] kept) { kept = NonMaxSuppression(boxes, scores, most, iou, least) }"""
ROI_ALIGN = """(float[b,c,h,w] image, float[k,4] boxes, int64[k] rows) => (float[k,c,5,7] crops) {
    crops = RoiAlign<output_height = 5, output_width = 7, sampling_ratio = 2>(image, boxes, rows)
}"""


def run(name, settings, **inputs):
    kind = args.BUILTINS[name]
    module = getattr(builtin, kind.__name__)(kind(**settings))
    results = module(**{key: torch.tensor(array) for key, array in inputs.items()})
    return {key: tensor.numpy() for key, tensor in results.items()}


def random_boxes(rng, *shape):
    start = rng.uniform(0, 20, (*shape, 2))
    return np.concatenate([start, start + rng.uniform(1, 20, (*shape, 2))], -1).astype("f4")


def test_nms_keeps_what_onnx_runtimes_does(tmp_path):
    path = write(tmp_path / "nms.onnx", NMS)
    cases = itertools.product([1, 3, 90], [0.1, 0.5], [0.3, 0.99], [True, False], [12, 512])
    for seed, (count, iou, least, per_class, top_k) in enumerate(cases):
        rng = np.random.default_rng(seed)
        boxes, scores = random_boxes(rng, 2, count), rng.random((2, count, 3), "f4")
        settings = {"iou": iou, "threshold": least, "per_class": per_class, "top_k": top_k}
        got = run("nms", settings | {"format": "xyxy", "max_boxes": 12}, boxes=boxes, scores=scores)

        best, labels = scores.max(2), scores.argmax(2)
        best[best < np.sort(best)[:, -top_k:][:, :1]] = 0
        by_class = best[:, None] * (labels[:, None] == np.arange(3)[:, None] if per_class else 1)
        limits = {"most": np.array(99), "iou": np.array(iou, "f4"), "least": np.array(least, "f4")}
        kept = own_answer(path, {"boxes": boxes, "scores": by_class, **limits})["kept"]
        for row in range(2):
            order = sorted(kept[kept[:, 0] == row, 2], key=lambda i, row=row: -best[row, i])[:12]
            padding = 12 - len(order)
            assert got["count"][row] == len(order)
            assert got["boxes"][row].tolist() == boxes[row, order].tolist() + [[0] * 4] * padding
            assert got["scores"][row].tolist() == best[row, order].tolist() + [0] * padding
            assert got["labels"][row].tolist() == labels[row, order].tolist() + [-1] * padding


@pytest.mark.parametrize(
    ("settings", "inputs", "score", "label"),
    [
        ({"format": "xywh"}, {"boxes": [[1, 2, 4, 6]], "scores": [0.5], "labels": [7]}, 0.5, 7),
        ({"transposed": True}, {"predictions": [[3], [5], [4], [6], [0.1], [0.5]]}, 0.5, 1),
        ({"objectness": True}, {"predictions": [[3, 5, 4, 6, 0.5, 0.8, 0.1]]}, 0.4, 0),
        (
            {"activation": "sigmoid"},
            {"predictions": [[np.nan, 5, 4, 6, 9], [3, 5, 4, 6, 0]]},
            0.5,
            0,
        ),
        (
            {"activation": "softmax", "background": -1},
            {"boxes": [[3, 5, 4, 6]], "scores": [np.log([1, 3, 6]).tolist()]},
            0.3,
            1,
        ),
    ],
)
def test_nms_reads_each_detectors_layout(settings, inputs, score, label):
    batch = {name: np.array([rows]) for name, rows in inputs.items()}
    got = run("nms", {"format": "cxcywh", "max_boxes": 2} | settings, **batch)
    assert got["boxes"].tolist() == [[[1, 2, 5, 8], [0, 0, 0, 0]]]
    assert got["scores"][0] == pytest.approx([score, 0])
    assert got["labels"].tolist() == [[label, -1]]


def test_nms_takes_no_boxes_at_all_and_refuses_a_wrong_layout():
    got = run("nms", {"format": "xyxy"}, boxes=np.zeros((1, 0, 4)), scores=np.zeros((1, 0)))
    assert (got["count"], got["boxes"].shape) == ([0], (1, 20, 4))
    with pytest.raises(ScheddError, match=r"its scores must be \[1, 3\]"):
        run("nms", {"format": "xyxy"}, boxes=np.zeros((1, 3, 4)), scores=np.zeros((1, 5, 3)))


def test_crops_are_those_of_roi_align(tmp_path):
    rng = np.random.default_rng(0)
    frames, boxes = rng.integers(0, 256, (2, 40, 50, 3), "u1"), random_boxes(rng, 2, 3)
    job = {"image": frames.transpose(0, 3, 1, 2).astype("f4"), "boxes": boxes.reshape(-1, 4)}
    path = write(tmp_path / "crop.onnx", ROI_ALIGN)
    expected = own_answer(path, job | {"rows": np.arange(2).repeat(3)})["crops"]
    got = run("crop", {"size": [5, 7]}, image=frames, boxes=boxes)["crops"]
    np.testing.assert_allclose(got, expected, atol=0.01)
    settings = {"size": [5, 7], "normalized": True, "scale": "1/255", "mean": [0, 1, 2], "std": 2}
    got = run("crop", settings, image=job["image"], boxes=boxes / [50, 40, 50, 40])["crops"]
    np.testing.assert_allclose(got, (expected / 255 - np.arange(3)[:, None, None]) / 2, atol=1e-4)


@pytest.mark.parametrize("resize", ["stretch", "letterbox", "crop"])
@pytest.mark.parametrize("shape", [(200, 311), (290, 180)])
def test_a_box_in_the_tensor_goes_back_to_where_it_was_drawn(resize, shape):
    frame, file = np.zeros((*shape, 3), "u1"), io.BytesIO()
    frame[90:130, 70:160] = 255
    Image.fromarray(frame).save(file, "PNG")
    config = ImageConfig(resize=resize, placement="at")
    signature = with_pictures(Signature({"x": TensorSpec("uint8", (1, 96, 128, 3))}), config)
    job = image_encoding.decode_request(file.getvalue(), signature, config).inputs
    y, x = np.nonzero(job["x"][0, ..., 0] > 127)
    boxes = np.array(
        [[[x.min(), y.min(), x.max() + 1, y.max() + 1], [0] * 4, [-999, -999, 999, 999]]]
    )
    got = run("to_frame", {}, boxes=boxes, image=job["x"], placement=job["at"])["boxes"]
    expected = [[[70, 90, 160, 130], [0] * 4, [0, 0, *shape[::-1]]]]
    np.testing.assert_allclose(got, expected, atol=1.6)
    if resize != "crop":
        again = run("to_frame", {"resize": resize}, boxes=boxes, image=job["x"], frame=frame)
        np.testing.assert_allclose(again["boxes"], got, atol=1e-3)


def test_top_k():
    got = run("top_k", {"k": 2, "activation": "softmax"}, scores=np.log([[2, 1, 7]]))
    assert got["labels"].tolist() == [[2, 0]]
    assert got["scores"][0] == pytest.approx([0.7, 0.2])
