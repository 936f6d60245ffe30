"""A headless EGL renderer at 60 Hz beside closed-loop ViT-L/16, with and without `hold`.

Needs a GPU, a running broker and moderngl. A frame's time runs from when it was due until the GPU
has drawn it, so with `hold` it includes the wait for the turn.
"""

import argparse
import contextlib
import json
import time
from collections import defaultdict

import moderngl
from common import HEAVY, summary

from schedd.client import BlockingClient
from schedd.trials.bench.served import closed_loop
from schedd.trials.daemon import trial_daemon

RATE_HZ = 60
RENDER = {
    "kind": "external",
    "class": "critical",
    "graphics": True,
    "rate_hz": RATE_HZ,
    "run_ms": 6,
    "deadline_ms": 16,
}
VERTICES = """#version 330
void main() { gl_Position = vec4(gl_VertexID % 2 * 4 - 1, gl_VertexID / 2 * 4 - 1, 0, 1); }"""
FRAGMENTS = """#version 330
uniform float phase;
out vec4 colour;
void main() {
    vec2 p = gl_FragCoord.xy / 1080;
    for (int i = 0; i < 24; i++) p += 0.1 * sin(3 * p.yx + phase + i);
    colour = vec4(fract(p), 0.5, 1);
}"""


def renderer():
    gl = moderngl.create_context(standalone=True, backend="egl")
    program = gl.program(vertex_shader=VERTICES, fragment_shader=FRAGMENTS)
    gl.simple_framebuffer((1920, 1080)).use()
    triangle = gl.vertex_array(program, [])

    def draw():
        program["phase"] = time.monotonic() % 6
        triangle.render(vertices=3)
        gl.finish()

    draw()
    assert len(set(gl.fbo.read())) > 100, "nothing was drawn"
    return draw, gl.info["GL_RENDERER"]


def frames(draw, turn, count):
    start = time.monotonic() + 0.05
    for due in (start + number / RATE_HZ for number in range(count)):
        time.sleep(max(0, due - time.monotonic()))
        with turn():
            began = time.monotonic()
            draw()
            ended = time.monotonic()
        yield (ended - due) * 1e3, (ended - began) * 1e3


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--broker", default="mqtt://127.0.0.1:1883")
    parser.add_argument("--frames", type=int, default=300, help="in each round")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    draw, name = renderer()
    times = defaultdict(list)
    settings = {"broker": {"url": options.broker}, "workloads": {"render": RENDER, "heavy": HEAVY}}
    with trial_daemon(settings) as daemon, BlockingClient(daemon.url, node=daemon.node) as client:
        daemon.wait_ready()
        turns = {"hold": lambda: client.hold("render"), "no hold": contextlib.nullcontext}
        for loaded in [False, True] * options.rounds:
            with closed_loop(daemon, "heavy") if loaded else contextlib.nullcontext():
                for how, turn in turns.items():
                    label = f"{'loaded' if loaded else 'alone'}, {how}"
                    times[label] += frames(draw, turn, options.frames)
    print(name)
    for label, pairs in times.items():
        whole, drawing = map(list, zip(*pairs, strict=True))
        print(label, json.dumps({"frame": summary(whole), "drawing": summary(drawing)}))


if __name__ == "__main__":
    main()
