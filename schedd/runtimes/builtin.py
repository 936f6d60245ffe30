"""`builtin:NAME`: the steps between a detector and what follows it.

No shape depends on a value and nothing is read on the host, so they can be captured. Boxes are
[batch, count, 4], as left, top, right and bottom. Rows beyond those that were found are zeros.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from schedd.config import builtins as args
from schedd.config.image import ImageConfig
from schedd.config.models import BUILTIN
from schedd.errors import ScheddError
from schedd.protocol.image_geometry import Size, fit
from schedd.runtimes.base import Model, Source, Target
from schedd.runtimes.pytorch.device import dtype_of, prepare
from schedd.runtimes.pytorch.model import forward_model

Outputs = dict[str, Tensor]


def load(source: Source, target: Target) -> Model:
    device, name = prepare(target), source.model.removeprefix(BUILTIN)
    module = _MODULES[name](args.BUILTINS[name].model_validate(source.args)).to(device)
    return forward_model(module, lambda inputs: module(**inputs), source.inputs, source, device)


class TopK(nn.Module):
    def __init__(self, config: args.TopK) -> None:
        super().__init__()
        self.config = config

    def forward(self, scores: Tensor) -> Outputs:
        k = self.config.k
        _require(scores.ndim > 0 and scores.shape[-1] >= k, "scores", scores, f"[..., {k} or more]")
        best, labels = _activated(scores, self.config.activation).topk(k)
        return {"scores": best, "labels": labels}


class Nms(nn.Module):
    def __init__(self, config: args.Nms) -> None:
        super().__init__()
        self.config = config

    def forward(self, **inputs: Tensor) -> Outputs:
        config = self.config
        boxes, scores, labels = self._candidates(inputs)
        passes = (scores > config.threshold) & boxes.isfinite().all(2)
        scores, order = scores.masked_fill(~passes, -math.inf).sort(
            dim=1, descending=True, stable=True
        )
        scores, order = scores[:, : config.top_k], order[:, : config.top_k]
        boxes, labels = _corners(_rows(boxes, order), config.format), labels.gather(1, order)
        suppresses = _iou(boxes) > config.iou
        if config.per_class:
            suppresses &= labels[:, :, None] == labels[:, None]
        suppresses |= torch.eye(order.shape[1], dtype=torch.bool, device=order.device)

        # Greedy, and so exact: each round keeps the best that is left.
        kept_scores, kept = [], []
        for _ in range(config.max_boxes):
            best, index = scores.max(1, keepdim=True)
            scores = scores.masked_fill(_rows(suppresses, index)[:, 0], -math.inf)
            kept_scores.append(best)
            kept.append(index)
        scores, order = torch.cat(kept_scores, 1), torch.cat(kept, 1)
        empty = scores == -math.inf
        return {
            "boxes": _rows(boxes, order).masked_fill(empty[..., None], 0),
            "scores": scores.masked_fill(empty, 0),
            "labels": labels.gather(1, order).masked_fill(empty, -1),
            "count": (~empty).sum(1),
        }

    def _candidates(self, inputs: Outputs) -> tuple[Tensor, Tensor, Tensor]:
        """Each box, with its best class's score and that class. There is at least one."""
        config = self.config
        tensors = {name: self._by_box(name, tensor) for name, tensor in inputs.items()}
        if (both := tensors.get("predictions")) is not None:
            least = 5 + config.objectness
            _require(both.shape[2] >= least, "predictions", both, "[batch, boxes, 4 + classes]")
            tensors = {"boxes": both[..., :4], "scores": both[..., 4:]}
        boxes, scores, labels = tensors["boxes"], tensors["scores"], tensors.get("labels")
        _require(boxes.shape[2] == 4, "boxes", boxes, "[batch, boxes, 4]")
        count = list(boxes.shape[:2])
        fits = list(scores.shape[:2]) == count and scores.shape[2] > config.objectness
        _require(fits, "scores", scores, f"{count}, with or without classes after that")
        scores = _activated(scores, config.activation)
        if config.objectness:
            scores = scores[..., :1] * scores[..., 1:]
        classes = scores.shape[2]
        if labels is not None:
            _require(list(labels.shape) == [*count, 1], "labels", labels, str(count))
            _require(classes == 1, "scores", scores, f"{count}, as labels are fed")
        if config.background is not None and labels is not None:
            scores = scores.masked_fill(labels == config.background, -math.inf)
        elif config.background is not None:
            if not -classes <= config.background < classes:
                raise ScheddError(f"args.background is not one of the {classes} classes")
            is_background = (
                torch.arange(classes, device=scores.device) == config.background % classes
            )
            scores = scores.masked_fill(is_background, -math.inf)
        scores, best = scores.max(2)
        labels = best if labels is None else labels[..., 0].long()
        if not count[1]:
            boxes, labels = functional.pad(boxes, (0, 0, 0, 1)), functional.pad(labels, (0, 1))
            scores = functional.pad(scores, (0, 1), value=-math.inf)
        return boxes.float(), scores, labels

    def _by_box(self, name: str, tensor: Tensor) -> Tensor:
        """As [batch, boxes, values]."""
        if tensor.ndim == 2 and name in ("scores", "labels"):
            return tensor[..., None]
        _require(tensor.ndim == 3, name, tensor, "[batch, boxes, values]")
        return tensor.transpose(1, 2) if self.config.transposed else tensor


class ToFrame(nn.Module):
    def __init__(self, config: args.ToFrame) -> None:
        super().__init__()
        self.config = config

    def forward(
        self,
        boxes: Tensor,
        image: Tensor,
        placement: Tensor | None = None,
        frame: Tensor | None = None,
    ) -> Outputs:
        image = _planar("image", image, self.config.layout)
        pixels = _in_pixels(boxes, image, normalized=self.config.normalized)
        numbers: Any
        if placement is not None:
            wanted = [len(boxes), 6]
            _require(list(placement.shape) == wanted, "placement", placement, str(wanted))
            if self.config.resize:
                raise ScheddError("args.resize is for a frame, as a placement tells it: remove it")
            numbers = placement.float()[:, None, None].unbind(3)
        else:
            assert frame is not None
            numbers = self._placement(image, _planar("frame", frame, self.config.layout))
        scale_x, scale_y, left, top, width, height = numbers
        x = (pixels[..., 0::2] * scale_x + left).clamp(min=0).clamp(max=width)
        y = (pixels[..., 1::2] * scale_y + top).clamp(min=0).clamp(max=height)
        is_padding = (boxes == 0).all(2, keepdim=True)
        return {"boxes": torch.stack([x, y], 3).flatten(2).masked_fill(is_padding, 0)}

    def _placement(self, image: Tensor, frame: Tensor) -> tuple[float, ...]:
        if not self.config.resize:
            raise ScheddError(
                'say how the frame was fitted: add args.resize = "stretch" or "letterbox"'
            )
        (rows, columns), (height, width) = image.shape[2:], frame.shape[2:]
        table = ImageConfig(resize=self.config.resize)
        return fit(Size(width, height), Size(columns, rows), table).placement


class Crop(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, config: args.Crop) -> None:
        super().__init__()
        self.config = config
        for name, values in (("mean", config.mean), ("std", config.std)):
            self.register_buffer(name, torch.tensor(values, dtype=torch.float32)[:, None, None])

    def forward(self, boxes: Tensor, image: Tensor) -> Outputs:
        config, image = self.config, _planar("image", image, self.config.layout)
        boxes = _in_pixels(boxes, image, normalized=config.normalized).nan_to_num(0, 0, 0)
        (channels, height, width), count = image.shape[1:], boxes.shape[1]
        if not {len(config.mean), len(config.std)} <= {1, channels}:
            raise ScheddError(f"args.mean and args.std must each have 1 or {channels} values")
        if not count:
            return {"crops": boxes.new_zeros(0, channels, *config.size)}
        rows, columns = (side * config.sampling_ratio for side in config.size)

        def across(start: Tensor, end: Tensor, points: int, side: int) -> Tensor:
            shares = (torch.arange(points, device=boxes.device) + 0.5) / points
            return torch.lerp(start[..., None], end[..., None], shares) * (2 / side) - 1

        x = across(boxes[..., 0], boxes[..., 2], columns, width)[:, :, None]
        y = across(boxes[..., 1], boxes[..., 3], rows, height)[..., None]
        grid = torch.stack([x.expand(-1, -1, rows, -1), y.expand(-1, -1, -1, columns)], 4).flatten(
            1, 2
        )
        strip = functional.grid_sample(image.float(), grid, "bilinear", "border", False)
        strip = functional.avg_pool2d(strip, config.sampling_ratio)
        crops = (
            torch.unflatten(strip, 2, (count, -1))
            .transpose(1, 2)
            .reshape(-1, channels, *config.size)
        )
        return {"crops": (crops * config.scale - self.mean) / self.std}


_MODULES: dict[str, Any] = {"nms": Nms, "to_frame": ToFrame, "crop": Crop, "top_k": TopK}


def _require(holds: bool, name: str, tensor: Tensor, shape: str) -> None:
    if not holds:
        raise ScheddError(f"its {name} must be {shape}, not {dtype_of(tensor)}{list(tensor.shape)}")


def _activated(scores: Tensor, activation: str) -> Tensor:
    scores = scores.float()
    if activation == "softmax":
        return scores.softmax(-1)
    return scores.sigmoid() if activation == "sigmoid" else scores


def _rows(tensor: Tensor, order: Tensor) -> Tensor:
    return tensor.gather(1, order[..., None].expand(-1, -1, tensor.shape[2]))


def _corners(boxes: Tensor, form: str) -> Tensor:
    if form == "xyxy":
        return boxes
    start, size = boxes[..., :2], boxes[..., 2:]
    start = start - size / 2 if form == "cxcywh" else start
    return torch.cat([start, start + size], 2)


def _iou(boxes: Tensor) -> Tensor:
    """Of each pair. It is NaN for two that have no area, which then suppress nothing."""
    start, end = boxes[..., :2], boxes[..., 2:]
    near = torch.maximum(start[:, :, None], start[:, None])
    sides = (torch.minimum(end[:, :, None], end[:, None]) - near).clamp(min=0)
    shared, sizes = sides[..., 0] * sides[..., 1], end - start
    areas = sizes[..., 0] * sizes[..., 1]
    return shared / (areas[:, :, None] + areas[:, None] - shared)


def _planar(name: str, image: Tensor, layout: str | None) -> Tensor:
    """As [batch, channels, height, width]."""
    _require(2 <= image.ndim <= 4, name, image, "a picture, or a batch of them")
    if image.ndim == 2:
        return image[None, None]
    batch = image if image.ndim == 4 else image[None]
    if not layout:
        is_planar = batch.shape[1] in (1, 3)
        plain = is_planar != (batch.shape[3] in (1, 3))
        _require(plain, name, image, "a picture of 1 or 3 channels, or else set args.layout")
        layout = "nchw" if is_planar else "nhwc"
    return batch if layout == "nchw" else batch.permute(0, 3, 1, 2)


def _in_pixels(boxes: Tensor, image: Tensor, *, normalized: bool) -> Tensor:
    fits = boxes.ndim == 3 and boxes.shape[::2] == (len(image), 4)
    _require(fits, "boxes", boxes, f"[{len(image)}, boxes, 4]")
    if not normalized:
        return boxes.float()
    x, y = boxes.float()[..., 0::2] * image.shape[3], boxes.float()[..., 1::2] * image.shape[2]
    return torch.stack([x, y], 3).flatten(2)
