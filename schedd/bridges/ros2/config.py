"""The bridge's file, which maps topics to workloads."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeAlias, TypeVar

import msgspec

from schedd.errors import ScheddError, suggest
from schedd.system.toml_files import check_table, read_toml

Milliseconds: TypeAlias = Annotated[float, msgspec.Meta(gt=0)]
Finite: TypeAlias = Annotated[float, msgspec.Meta(ge=-1e9, le=1e9)]
Qos: TypeAlias = Literal["sensor_data", "reliable", "latched"]
JointField: TypeAlias = Literal["position", "velocity", "effort"]
Channels: TypeAlias = Literal["rgb", "bgr"]

ARRAY_DTYPES = {
    f"{kind}{bits}MultiArray": f"{kind.lower()}{bits}"
    for kind in ("Float", "Int", "UInt")
    for bits in ((32, 64) if kind == "Float" else (8, 16, 32, 64))
}
STAMPED = ("Image", "CompressedImage", "JointState")
PACKAGES = {
    **dict.fromkeys(STAMPED, "sensor_msgs"),
    **dict.fromkeys([*ARRAY_DTYPES, "String"], "std_msgs"),
    "Detection2DArray": "vision_msgs",
}
_SENSOR_MAX_AGE_MS = 1000


class Topic(msgspec.Struct):
    topic: str
    type: str
    qos: Qos | None = None
    channels: Channels = "rgb"
    joints: tuple[str, ...] = ()
    fields: Annotated[tuple[JointField, ...], msgspec.Meta(min_length=1)] = ("position",)


class Input(Topic):
    max_age_ms: Milliseconds | None = None
    sync_ms: Annotated[float, msgspec.Meta(ge=0)] | None = None
    default: str | None = None

    @property
    def lasts_ms(self) -> float:
        """A sensor that has gone silent must not feed its last reading for ever. A prompt stays."""
        return self.max_age_ms or (_SENSOR_MAX_AGE_MS if self.type in STAMPED else float("inf"))


class Output(Topic):
    scores: str | None = None
    classes: str | None = None
    labels: tuple[str, ...] = ()
    min_score: Finite = 0
    box_format: Literal["xyxy", "xywh", "cxcywh"] = "xyxy"
    scale: tuple[Finite, Finite] | None = None
    offset: tuple[Finite, Finite] = (0, 0)
    placement: str | None = None


class Route(msgspec.Struct):
    inputs: dict[str, Any]  # of Input, once they are checked
    outputs: dict[str, Any]  # of Output
    workload: str = ""
    trigger: str = ""
    deadline_ms: Milliseconds | None = None
    deadline_from: Literal["stamp", "arrival"] = "stamp"

    @property
    def unscaled_boxes(self) -> str | None:
        """An output of detections that would be wrong for a frame that was resized."""
        boxes = (pair for pair in self.outputs.items() if pair[1].type == "Detection2DArray")
        return next((key for key, each in boxes if not (each.scale or each.placement)), None)


class BridgeConfig(msgspec.Struct):
    routes: dict[str, Any]  # of Route
    network: bool = False
    modes: bool = False


Port = TypeVar("Port", Input, Output)
_INPUT_KEYS = {
    "Image": ("max_age_ms", "sync_ms", "channels"),
    "CompressedImage": ("max_age_ms", "sync_ms"),
    "JointState": ("max_age_ms", "sync_ms", "joints", "fields"),
    "String": ("max_age_ms", "default"),
    **dict.fromkeys(ARRAY_DTYPES, ("max_age_ms",)),
}
_OUTPUT_KEYS = {
    "Image": ("channels",),
    "JointState": ("joints", "fields"),
    "Detection2DArray": (
        *("scores", "classes", "labels", "min_score"),
        *("box_format", "scale", "offset", "placement"),
    ),
    **dict.fromkeys(["String", *ARRAY_DTYPES], ()),
}


def load(path: Path) -> BridgeConfig:
    config = check_table(read_toml(path), BridgeConfig, f"{path}: ")
    if not config.routes:
        raise ScheddError(f"{path}: routes: is empty: add a table such as [routes.detect]")
    config.routes = {
        name: _route(name, table, f"{path}: routes.{name}.")
        for name, table in config.routes.items()
    }
    return config


def _route(name: str, table: object, at: str) -> Route:
    route = check_table(table, Route, at)
    route.inputs = inputs = _topics(route.inputs, Input, _INPUT_KEYS, f"{at}inputs")
    route.outputs = _topics(route.outputs, Output, _OUTPUT_KEYS, f"{at}outputs")
    route.workload = route.workload or name
    # Not simply the first, or the order of the lines would let a prompt pace a policy.
    cameras = (key for key, each in inputs.items() if each.type.endswith("Image"))
    sensors = (key for key, each in inputs.items() if each.type in STAMPED)
    route.trigger = route.trigger or [*cameras, *sensors, *inputs][0]
    if (trigger := inputs.get(route.trigger)) is None:
        raise ScheddError(f"{at}trigger: is no input; {suggest(route.trigger, inputs)}")
    for key, each in inputs.items():
        if each.sync_ms is not None and (each is trigger or trigger.type not in STAMPED):
            raise ScheddError(
                f"{at}inputs.{key}.sync_ms: pairs an input with the stamp of another, which is "
                "the trigger: remove it, or name another trigger"
            )
    compressed = any(each.type == "CompressedImage" for each in inputs.values())
    if compressed and (boxes := route.unscaled_boxes):
        raise ScheddError(
            f"{at}outputs.{boxes}.scale: is missing, and the daemon may resize a compressed frame: "
            "give the frame's pixels for each of the model's, such as scale = [1, 1], or name the "
            "workload's placement"
        )
    return route


def _topics(
    tables: Mapping[str, Any], schema: type[Port], keys: Mapping[str, tuple[str, ...]], at: str
) -> dict[str, Port]:
    if not tables:
        raise ScheddError(f"{at}: is empty: add a topic")
    return {name: _topic(table, schema, keys, f"{at}.{name}.") for name, table in tables.items()}


def _topic(table: object, schema: type[Port], keys: Mapping[str, tuple[str, ...]], at: str) -> Port:
    given = check_table(table, schema, at).type
    kind: str = given.split("/")[-1]
    if kind not in keys or given.split("/")[0] not in (kind, PACKAGES[kind]):
        raise ScheddError(f"{at}type: {given!r} cannot be used here; {suggest(kind, keys)}")
    port = check_table(table, schema, at, ("topic", "type", "qos", *keys[kind]))
    port.type = kind
    if kind == "JointState" and not port.joints:
        raise ScheddError(f"{at}joints: is missing: list the joints' names in the model's order")
    for key, names in (("joints", port.joints), ("fields", port.fields)):
        for name in (name for name, count in Counter(names).items() if count > 1):
            raise ScheddError(f"{at}{key}: has {name!r} twice: remove one")
    return port
