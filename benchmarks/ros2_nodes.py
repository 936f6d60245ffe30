"""The camera and the echo of ros2.py, which run in ROS 2's Python."""

import json
import sys
import time

import numpy as np
import rclpy
from rclpy.executors import SingleThreadedExecutor
from rclpy.signals import SignalHandlerOptions
from sensor_msgs.msg import Image

from benchmarks.turns import medians_ms
from schedd.client import BlockingClient
from schedd.system.malloc import keep_freed_memory

_LOST_AFTER_S = 2


def frame_of(shape):
    return np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)


def image_of(pixels):
    height, width, count = pixels.shape
    size = {"height": height, "width": width, "step": width * count}
    return Image(encoding=f"8UC{count}", data=pixels.tobytes(), **size)


def echo(node, executor, shape):
    publisher, answer = (
        node.create_publisher(Image, "/echo/out", 5),
        image_of(frame_of(shape)[:1, :1]),
    )

    def reply(frame):
        answer.header = frame.header
        publisher.publish(answer)

    node.create_subscription(Image, "/echo/in", reply, 1)
    executor.spin()


def camera(node, executor, shape, url, workload, jobs, rate_hz):
    x = frame_of(shape)
    frame = image_of(x)

    def call_to(prefix):
        publisher, answers = node.create_publisher(Image, f"/{prefix}/in", 1), []
        node.create_subscription(Image, f"/{prefix}/out", answers.append, 5)

        def call():
            """Until the nodes have found each other, frames are lost."""
            while True:
                frame.header.stamp = node.get_clock().now().to_msg()
                publisher.publish(frame)
                give_up = time.monotonic() + _LOST_AFTER_S
                while time.monotonic() < give_up:
                    executor.spin_once(_LOST_AFTER_S)
                    if answers and (answer := answers.pop()).header == frame.header:
                        return np.frombuffer(answer.data, np.uint8).reshape(1, 1, -1)

        return call

    with BlockingClient(url, node="bench", name="direct") as client:
        client.wait_ready(120)
        shared = client.shared_array(shape, "uint8")

        def direct():
            shared[...] = x
            return client.infer(workload, x=shared)["y"]

        calls = [call_to("echo"), call_to("bridge"), direct]
        print(json.dumps(medians_ms(calls, x[:1, :1], jobs, rate_hz)))


def main(role, options):
    keep_freed_memory()  # as the bridge does
    rclpy.init(signal_handler_options=SignalHandlerOptions.NO)
    node, executor = rclpy.create_node(role), SingleThreadedExecutor()
    executor.add_node(node)
    {"echo": echo, "camera": camera}[role](node, executor, *json.loads(options))


if __name__ == "__main__":
    main(*sys.argv[1:])
