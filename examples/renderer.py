"""A renderer that stays its own program. While it draws, schedd pauses less urgent work."""

import itertools
import time

from schedd.client import BlockingClient, JobError, Unavailable

PERIOD_S = 0.1  # the config's rate_hz


def draw() -> None:
    """Your frame goes here. Wait for the GPU to finish it: glFinish(), or a Vulkan fence."""
    time.sleep(0.005)


def main() -> None:
    with BlockingClient("unix://", name="renderer", timeout_s=PERIOD_S) as client:
        for number in itertools.count():
            try:
                with client.hold("render") as grant:
                    draw()
                print(f"frame {number}: drawn in a turn of {grant.hold_ms:g} ms", flush=True)
            except (JobError, Unavailable) as error:
                # Drawing anyway would take the GPU from work that was promised it.
                print(f"frame {number}: skipped: {error}", flush=True)
            time.sleep(-time.monotonic() % PERIOD_S)


if __name__ == "__main__":
    main()
