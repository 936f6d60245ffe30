"""Stands in for nvidia-cuda-mps-control, which needs a GPU. It writes down what it is told."""

import os
import sys
import time
from pathlib import Path

control = Path(os.environ["CUDA_MPS_PIPE_DIRECTORY"], "control")
if sys.argv[1:] == ["-f"]:
    control.touch()
    while "quit" not in control.read_text():
        time.sleep(0.01)
else:
    with control.open("a") as file:
        file.write(sys.stdin.read())
