"""The trials' models as [workloads] tables. Nothing here imports a framework."""

from typing import Any, TypeAlias

from schedd.tensors import DType

Table: TypeAlias = dict[str, Any]


def model(factory: str, inputs: dict[str, tuple[DType, list[Any]]], /, **args: Any) -> Table:
    return {
        "model": f"python:schedd.trials.{factory}",
        "args": args,
        "inputs": {name: {"dtype": dtype, "shape": s} for name, (dtype, s) in inputs.items()},
    }


def classifier(factory: str, batch: int, half: bool = True, **args: Any) -> Table:
    return model(f"models:{factory}", {"image": ("uint8", [batch, 224, 224, 3])}, half=half, **args)


def distilbert(tokens: int | str, half: bool) -> Table:
    inputs: dict[str, tuple[DType, list[Any]]] = dict.fromkeys(
        ("ids", "mask"), ("int32", [1, tokens])
    )
    return model("networks:DistilBert", inputs, half=half)


def critical(rate_hz: float, deadline_ms: float, **settings: Any) -> Table:
    return {"class": "critical", "rate_hz": rate_hz, "deadline_ms": deadline_ms, **settings}


def small(batch: int = 1) -> Table:
    """What takes a GPU's model's place on the CPU, where a benchmark can only try itself out."""
    return model("loads:decode", {"x": ("float32", [batch, 256])}, width=256, layers=2)


def policy(hidden: int = 512) -> Table:
    inputs: dict[str, tuple[DType, list[Any]]] = {
        "obs": ("float32", [1, 96]),
        "h_in": ("float32", [1, hidden]),
    }
    return model("loads:Policy", inputs, hidden=hidden) | {"state": {"h_in": "h_out"}}


GPU_MODELS = {
    "resnet": classifier("resnet50", 1),
    "vit": classifier("vit", 32, large=True),
    "decode": model("loads:decode", {"x": ("float16", [1, 8192])}, half=True),
    "gemm": model("loads:Gemm", {"x": ("float16", [1, 8192])}, half=True),
    "detr": model("networks:Detr", {"image": ("uint8", [1, 480, 640, 3])}, half=True),
    "whisper": model("networks:Whisper", {"features": ("float32", [1, 80, 3000])}, half=True),
    "distilbert": distilbert(128, half=True),
    "gpt2": model("networks:Gpt2Step", {"token": ("int64", [1, 1])}, half=True),
    "policy": policy(),
}
CPU_MODELS = dict.fromkeys(GPU_MODELS, small()) | {
    "policy": policy(16),
    "vit": small(256),
    "gemm": model("loads:Gemm", {"x": ("float32", [1, 256])}, width=256),
}


def uncaptured(on_gpu: bool) -> dict[str, Table]:
    """Models that read values on the host, or draw random numbers."""
    resnet = (GPU_MODELS if on_gpu else CPU_MODELS)["resnet"]
    eager = model("loads:AboveAverage", {}, model=resnet["model"], args=resnet["args"])
    side, proposals = (480, 1000) if on_gpu else (48, 4)
    image: dict[str, tuple[DType, list[Any]]] = {"image": ("uint8", [side, side * 4 // 3, 3])}
    size: Table = {"half": True} if on_gpu else {"width": 128, "layers": 1}
    return {
        "uncaptured": eager | {"inputs": resnet["inputs"]},
        "detector": model("zoo:Detector", image, side=side, proposals=proposals),
        "denoise": model("loads:Denoiser", {"obs": ("float32", [1, 96])}, **size),
    }
