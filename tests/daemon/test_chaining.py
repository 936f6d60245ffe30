"""A worker goes on to its next job before the daemon has made the last one's reply."""

import asyncio

import numpy as np
import pytest

from schedd.client import JobFailed, JobRefused, Unavailable
from tests import models
from tests.programs import frozen
from tests.support import assert_same, connect, external, model, random, serving, until


@pytest.fixture(scope="module")
def device():
    return "cpu"


@pytest.fixture(scope="module")
def daemon(mosquitto, device):
    workloads = {
        "telling": model("telling", (2,), example={"x": [0, 0]}),
        "moody": model("moody", (8,), group="all"),
        "heavy": model("heavy", (64, 256), args={"rounds": 10}, group="all"),
        "holder": external(4000),
    }
    with serving(mosquitto, workloads, device={"id": device}) as daemon:
        yield daemon
        assert "Traceback" not in daemon.log


async def send_all(client, workload, inputs, **options):
    """Returns once the daemon has them."""
    jobs = [asyncio.create_task(client.infer(workload, x=x, **options)) for x in inputs]
    await asyncio.sleep(0)
    with pytest.raises(JobRefused):
        await client.infer("unknown")
    return jobs


@pytest.mark.parametrize(("encoding", "mark"), [("tensors", 10), ("shm", 20)])
async def test_the_next_job_runs_while_the_daemon_is_stopped(daemon, encoding, mark):
    given = np.float32([[400, mark], [0, mark + 1], [0, mark + 2]])
    async with connect(daemon, url="unix://") as client:
        jobs = await send_all(client, "telling", given, encoding=encoding)
        with frozen(daemon.process):
            await until(lambda: f"ran {mark + 1}" in daemon.log)
        results = await asyncio.gather(*jobs)
    np.testing.assert_array_equal([result["output"] for result in results], 2 * given)


async def test_a_job_that_is_withdrawn_as_it_starts_spoils_no_other(daemon):
    given = np.float32([[400, 30], [100, 31]])
    async with connect(daemon, "stays", "unix://") as client:
        async with connect(daemon, "leaves", "unix://") as leaving:
            (first,) = await send_all(client, "telling", given[:1])
            (second,) = await send_all(leaving, "telling", given[1:])
            with frozen(daemon.process):
                await leaving.__aexit__()
                await until(lambda: "ran 31" in daemon.log)
        assert isinstance((await asyncio.gather(second, return_exceptions=True))[0], Unavailable)
        assert (await first)["output"][1] == 60
        assert (await client.infer("telling", x=np.float32([0, 32])))["output"][1] == 64


async def test_each_has_its_own_outcome_and_a_hold_stops_them_all(daemon, device):
    orders = [np.full(8, order, np.float32) for order in (50, 2, -1, 3, 4)]
    given = random((12, 64, 256))
    async with connect(daemon, url="unix://") as client:
        jobs = await send_all(client, "moody", orders)
        outcomes = await asyncio.gather(*jobs, return_exceptions=True)
        assert isinstance(outcomes.pop(2), JobFailed)
        assert [outcome["output"][0] for outcome in outcomes] == [100, 4, 6, 8]

        jobs = await send_all(client, "heavy", given)
        async with client.hold("holder"):
            await asyncio.sleep(0.2)
            done = sum(job.done() for job in jobs)
            await asyncio.sleep(0.3)
            assert sum(job.done() for job in jobs) == done
        for x, result in zip(given, await asyncio.gather(*jobs), strict=True):
            assert_same(result, models.run_directly(models.heavy(rounds=10), device, x=x), 1e-2)
