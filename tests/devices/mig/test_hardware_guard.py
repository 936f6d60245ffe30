"""Each attempt here is aimed at a harmless decoy, so a broken guard costs only a failed test."""

import ctypes
import os
import subprocess
import sys

import pynvml
import pytest

from tests.hardware_guard import PROGRAMS, REFUSAL

SETTERS = [
    "nvmlDeviceSetMigMode",
    "nvmlDeviceSetPersistenceMode",
    "nvmlDeviceCreateGpuInstanceWithPlacement",
    "nvmlGpuInstanceCreateComputeInstance",
    "nvmlGpuInstanceDestroy",
    "nvmlComputeInstanceDestroy",
    "nvmlDeviceResetGpuLockedClocks",
]
LOOK_UP = "import ctypes; ctypes.CDLL('libc.so.6').nvmlDeviceSetMigMode"


@pytest.fixture
def decoy_library(monkeypatch):
    monkeypatch.setattr(pynvml, "nvmlLib", ctypes.CDLL("libc.so.6"))
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})


@pytest.fixture(params=PROGRAMS)
def decoy_program(request, tmp_path):
    path = tmp_path / request.param
    path.write_text("#!/bin/sh\n")
    path.chmod(0o755)
    return path


@pytest.mark.parametrize("name", SETTERS)
def test_setters_cannot_be_looked_up(decoy_library, name):
    with pytest.raises(RuntimeError, match=REFUSAL):
        pynvml._nvmlGetFunctionPointer(name)


@pytest.mark.parametrize("name", ["nvmlInitWithFlags", "nvmlDeviceGetMigMode", "nvmlShutdown"])
def test_getters_reach_the_library(decoy_library, name):
    with pytest.raises(pynvml.NVMLError_FunctionNotFound):
        pynvml._nvmlGetFunctionPointer(name)


def test_programs_cannot_be_started(decoy_program):
    for attempt in (
        lambda: subprocess.run([decoy_program]),
        lambda: subprocess.run(f"true && {decoy_program} -h", shell=True),
        lambda: os.system(str(decoy_program)),
        lambda: os.posix_spawn(decoy_program, [decoy_program], {}),
    ):
        with pytest.raises(RuntimeError, match=REFUSAL):
            attempt()


def test_a_script_finds_a_refusing_program_first(decoy_program):
    done = subprocess.run(
        ["/bin/sh"],
        input=decoy_program.name,
        env={"PATH": str(decoy_program.parent)},
        capture_output=True,
        text=True,
    )
    assert REFUSAL in done.stderr


@pytest.mark.parametrize("environment", [None, {}, {"PYTHONPATH": "."}])
def test_children_and_grandchildren_are_guarded(environment):
    nested = (
        f"import subprocess, sys; subprocess.run([sys.executable, '-c', {LOOK_UP!r}], env={{}})"
    )
    for code in (LOOK_UP, nested):
        done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True)
        assert f"nvmlDeviceSetMigMode {REFUSAL}" in done.stderr.decode()
