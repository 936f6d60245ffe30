import json
import os

import pytest

from schedd.trials.daemon import free_port
from tests.runtimes.kernels.samples import SCALE
from tests.support import schedd

pytestmark = pytest.mark.gpu


def test_init_finds_the_gpu_and_doctor_proves_its_gates(tmp_path):
    (tmp_path / "scale.cu").write_text(SCALE)
    config, options = "schedd.toml", {"cwd": tmp_path}
    paths = os.environ["PYTHONPATH"].split(os.pathsep)
    options["env"] = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, paths))}
    written = schedd(
        *("init", "python:tests.models:mlp", "scale.cu", "--rate", 10, "--json"),
        *("--node", f"test-{os.getpid()}", "--broker", f"mqtt://127.0.0.1:{free_port()}"),
        *("--metrics", f"127.0.0.1:{free_port()}"),
        **options,
    )
    print(written.stdout, written.stderr)
    assert json.loads(written.stdout)["device"] == "cuda:0"
    assert "mig" not in (tmp_path / config).read_text()

    examined = schedd("doctor", config, "--json", **options)
    print(examined.stdout, examined.stderr)
    verdicts = {each["check"]: each["verdict"] for each in json.loads(examined.stdout)}
    for check in ("driver", "CUDA", "MIG", "gates", "torch", "kernels"):
        assert verdicts[check] == "ok", check
    assert examined.returncode == 0

    planned = schedd("plan", config, **options)
    assert planned.returncode == 0, planned.stdout + planned.stderr
