"""A camera service: it writes each frame to shared memory once, and has a model look at it."""

import asyncio
import itertools

import numpy as np

from schedd.client import Client, JobError, Unavailable

PERIOD_S = 0.1  # the config's rate_hz


def capture_into(frame: np.ndarray, number: int) -> None:
    """Your camera goes here. This one sees a light that moves to the right."""
    frame[:] = 0
    frame[0, 120, number % 320] = 255


async def main() -> None:
    loop = asyncio.get_running_loop()
    # Rates are kept by client name, so a camera has a fixed one.
    async with Client("unix://", name="front-camera") as client:
        frame = client.shared_array((1, 240, 320, 3), "uint8")
        for number in itertools.count():
            capture_into(frame, number)
            try:
                spot = await client.infer("track", image=frame)
                row, column, ms = spot["row"][0], spot["column"][0], spot.timing.total_ms
                print(f"frame {number}: light at {row}, {column} in {ms:.1f} ms", flush=True)
            except (JobError, Unavailable) as error:
                print(f"frame {number}: dropped: {error}", flush=True)
            await asyncio.sleep(-loop.time() % PERIOD_S)  # to the next tick, never catching up


if __name__ == "__main__":
    asyncio.run(main())
