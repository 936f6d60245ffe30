"""A client that calls schedd in each way there is, and times the broker without it."""

import asyncio
import io
from collections.abc import Callable

import numpy as np
from PIL import Image

from schedd.client import BlockingClient, Unavailable
from schedd.client.calls import Encoding
from schedd.protocol.messages import Timing
from schedd.samples import sample
from schedd.tensors import Array
from schedd.transport.addresses import broker_address
from schedd.transport.credentials import Broker
from schedd.transport.mqtt import MqttConnection
from schedd.trials.bench.served import TIMEOUT_S, Served
from schedd.trials.remote import Remote


class OverheadClient(Served):
    """Each `prepare_` method makes a job called `name`."""

    async def prepare_shm(self, name: str, workload: str) -> None:
        await self.prepare(workload, 2, name)

    async def prepare_encoded(self, name: str, workload: str, encoding: Encoding) -> None:
        inputs = await self._inputs(workload)

        async def job(_: int) -> Timing:
            return (await self.client.infer(workload, inputs, encoding=encoding)).timing

        self.jobs[name] = job

    async def prepare_image(self, name: str, workload: str) -> None:
        (pixels,) = (await self._inputs(workload)).values()
        jpeg = _photo_like(*pixels.shape[1:3])

        async def job(_: int) -> Timing:
            return (await self.client.infer_image(workload, jpeg)).timing

        self.jobs[name] = job

    async def prepare_blocking(self, name: str, workload: str, url: str) -> None:
        blocking = BlockingClient(url, node=self.client.node, timeout_s=TIMEOUT_S)
        client, inputs = self.enter_context(blocking), await self._inputs(workload)

        async def job(_: int) -> Timing:
            return client.infer(workload, inputs).timing

        self.jobs[name] = job

    async def prepare_hold(self, name: str, workload: str) -> None:
        async def job(_: int) -> Timing:
            async with self.client.hold(workload) as grant:
                return grant.timing

        self.jobs[name] = job

    async def answer_echoes(self, url: str, topic: str) -> None:
        """With one byte, so that only the request's way is charged to the broker."""
        link = await self._link(url, f"{topic}/ping", lambda: link.publish(f"{topic}/pong", b"1"))

    async def prepare_echoes(self, url: str, topic: str, sizes: dict[str, int]) -> None:
        back = asyncio.Semaphore(0)
        link = await self._link(url, f"{topic}/pong", back.release)
        for name, size in sizes.items():

            async def job(_: int, payload: bytes = bytes(size)) -> None:
                link.publish(f"{topic}/ping", payload)
                try:
                    async with asyncio.timeout(TIMEOUT_S):
                        await back.acquire()
                except TimeoutError:
                    raise Unavailable("no echo came") from None

            self.jobs[name] = job

    async def _inputs(self, workload: str) -> dict[str, Array]:
        return sample((await self.client.wait_ready()).workloads[workload].inputs, 0)

    async def _link(self, url: str, topic: str, on_message: Callable[[], None]) -> MqttConnection:
        connected, broker = asyncio.Event(), Broker(broker_address(url))
        name = topic.replace("/", "-")
        link = MqttConnection(broker, name, [topic], lambda *_: on_message(), connected.set, qos=0)
        link.start()
        self.push_async_callback(link.close)
        await connected.wait()
        return link


def caller() -> Remote:
    return Remote(f"{__name__}:OverheadClient")


def _photo_like(height: int, width: int) -> bytes:
    """Smooth, since noise would be many times a camera's JPEG in size and in work."""
    coarse = np.random.default_rng(0).integers(0, 256, (height // 8, width // 8, 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(coarse).resize((width, height)).save(file, "JPEG", quality=85)
    return file.getvalue()
