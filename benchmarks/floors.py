"""The floors that `schedd plan --record` gives the benchmarks' models. It needs no GPU.

python benchmarks/floors.py [RECORD]
"""

import pkgutil
import sys
import tempfile
from pathlib import Path

import torch
from msgspec.structs import replace

from schedd.admission.roofline import estimate
from schedd.config import Config
from schedd.daemon.control.discovery import supply_of
from schedd.daemon.workers.specs import source_of
from schedd.devices import load_record
from schedd.runtimes.pytorch.counts import count_file
from schedd.trials.catalog import GPU_MODELS


def main(record="h100"):
    halved = {name: table for name, table in GPU_MODELS.items() if "half" in table["args"]}
    config = Config.model_validate({"workloads": halved})
    supply = supply_of(config, load_record(record))
    print("model         GFLOP  weights MB  floor ms")
    for name, workload in config.workloads.items():
        source = source_of(config, workload)
        with torch.device("meta"), tempfile.TemporaryDirectory() as folder:
            factory = pkgutil.resolve_name(source.model.removeprefix("python:"))
            module = factory(**source.args | {"half": False}).to("meta", torch.float16).eval()
            specs = source.inputs.values()
            inputs = tuple(torch.empty(s.shape, dtype=getattr(torch, s.dtype)) for s in specs)
            path = Path(folder, "model.pt2")
            torch.export.save(torch.export.export(module, inputs), path)
            counts = count_file(path, replace(source, inputs={}))
        found = estimate(counts, workload, supply, "device")
        figures = f"{found.flops / 1e9:8.1f} {found.weight_bytes / 1e6:11.1f} {found.floor_ms:9.4f}"
        print(f"{name:10} {figures}  {found.gap or ''}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
