"""Turns a job's result into messages."""

import array
import importlib
import math
import os
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from schedd.bridges.ros2 import images
from schedd.bridges.ros2.config import ARRAY_DTYPES, PACKAGES, Output
from schedd.bridges.ros2.values import Misfit, cast
from schedd.errors import ScheddError
from schedd.tensors import PLACEMENT, Array, TensorSpec, at_rank


def messages_of(kind: str) -> Any:
    """The module that has that type of message."""
    package = PACKAGES[kind]
    try:
        return importlib.import_module(f"{package}.msg")
    except ImportError:
        debian = f"ros-{os.environ.get('ROS_DISTRO', '$ROS_DISTRO')}-{package.replace('_', '-')}"
        raise ScheddError(
            f"{kind} needs {package}: run `sudo apt install {debian}`, or use another type"
        ) from None


def needed(name: str, output: Output) -> list[str]:
    """The workload's outputs that go into the message."""
    return [each for each in (name, output.scores, output.classes, output.placement) if each]


def write(result: Mapping[str, Any], name: str, output: Output, header: Any, msgs: Any) -> Any:
    """`msgs` is `messages_of` its type."""
    for key in needed(name, output):
        is_text = isinstance(result[key], str) or result[key].dtype == object
        if is_text != (output.type == "String") and key != output.classes:
            raise Misfit(f"{output.type} cannot hold {'text' if is_text else 'numbers'}")
    message, values = getattr(msgs, output.type)(), result[name]
    if output.type == "String":
        message.data = _text(values)
    elif output.type in ARRAY_DTYPES:
        message.layout.dim = [
            msgs.MultiArrayDimension(size=size, stride=math.prod(values.shape[axis:]))
            for axis, size in enumerate(values.shape)
        ]
        _fill(message.data, cast(values, ARRAY_DTYPES[output.type]))
    else:
        message.header = header
        if output.type == "Image":
            _write_image(message, values, output)
        elif output.type == "JointState":
            _write_joints(message, values, output)
        else:
            message.detections = _detections(result, name, output, header, msgs)
    return message


def _fill(field: "array.array[Any]", values: Array) -> None:
    """In place, since a message's setter may check or copy its values one at a time."""
    field.frombytes(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)


def _text(values: str | Array) -> str:
    if not isinstance(values, str) and values.size != 1:
        raise Misfit(f"a String holds one text; got {values.size}")
    text: str = values if isinstance(values, str) else values.item()
    if "\0" in text:
        raise Misfit("a String cannot hold the NUL in this text")
    return text


def _write_image(message: Any, values: Array, output: Output) -> None:
    pixels, message.encoding = images.to_pixels(values, output.channels)
    message.height, message.width, count = pixels.shape
    message.step = message.width * count * pixels.itemsize
    message.is_bigendian = int(sys.byteorder == "big")
    _fill(message.data, pixels)


def _write_joints(message: Any, values: Array, output: Output) -> None:
    count = len(output.fields) * len(output.joints)
    if at_rank(values.shape, 1) != (count,):
        raise Misfit(
            f"expected {count} values, one for each joint and field; got {TensorSpec.of(values)}: "
            "list other joints, or use a multi-array"
        )
    message.name = list(output.joints)
    rows = values.astype(np.float64).reshape(len(output.fields), -1)
    for field, row in zip(output.fields, rows, strict=True):
        _fill(getattr(message, field), row)


def _detections(
    result: Mapping[str, Any], name: str, output: Output, header: Any, msgs: Any
) -> list[Any]:
    boxes, scores, classes = _columns(result, name, output)
    kept = (scores > output.min_score) & np.isfinite(boxes).all(axis=1)
    first, second = boxes[kept, :2], boxes[kept, 2:]
    sizes = second - first if output.box_format == "xyxy" else second
    centres = first if output.box_format == "cxcywh" else first + sizes / 2
    scale = output.scale or (1, 1)
    centres, sizes = (centres - output.offset) * scale, sizes * scale
    if output.placement:
        if TensorSpec.of(placement := result[output.placement]) != PLACEMENT:
            raise Misfit(f"expected a placement of {PLACEMENT}; got {TensorSpec.of(placement)}")
        centres, sizes = centres * placement[0, :2] + placement[0, 2:4], sizes * placement[0, :2]
    rows = np.column_stack([centres, sizes, scores[kept]])
    detections = []
    for (x, y, width, height, score), label in zip(
        rows.tolist(), _labels(classes[kept], output), strict=True
    ):
        detection, guess = msgs.Detection2D(), msgs.ObjectHypothesisWithPose()
        guess.hypothesis.class_id, guess.hypothesis.score = label, score
        detection.header, detection.results, box = header, [guess], detection.bbox
        box.center.position.x, box.center.position.y, box.size_x, box.size_y = x, y, width, height
        detections.append(detection)
    return detections


def _columns(result: Mapping[str, Any], name: str, output: Output) -> tuple[Array, Array, Array]:
    """Scores and classes that are no outputs of their own follow each box's four numbers."""
    rows = result[name].reshape(at_rank(result[name].shape, 2)).astype(np.float64)
    own = [key for key in (output.scores, output.classes) if key]
    widths = (4,) if output.scores else (5,) if output.classes else (5, 6)
    if (
        rows.ndim != 2
        or rows.shape[1] not in widths
        or any(np.size(result[key]) != len(rows) for key in own)
    ):
        got = ", ".join(f"{key}: {list(np.shape(result[key]))}" for key in (name, *own))
        raise Misfit(
            "expected boxes of [N, 4] with N scores and classes, or rows of a box, a score and a "
            f"class; got {got}"
        )
    scores = np.ravel(result[output.scores]) if output.scores else rows[:, 4]
    classes = rows[:, 5] if rows.shape[1] == 6 else np.zeros(len(rows))
    return rows[:, :4], scores, np.ravel(result[output.classes]) if output.classes else classes


def _labels(classes: Array, output: Output) -> list[str]:
    if classes.dtype.kind in "OU":
        return list(map(str, classes))
    numbers: list[int] = cast(classes, "int64").tolist()
    if not output.labels:
        return list(map(str, numbers))
    for number in (each for each in numbers if not 0 <= each < len(output.labels)):
        raise Misfit(f"got the class {number}, and there are {len(output.labels)} labels")
    return [output.labels[number] for number in numbers]
