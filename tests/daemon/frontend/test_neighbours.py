"""A client that gives up, stalls or stops reading costs no other client anything."""

import asyncio
import contextlib
import json
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

from schedd.client import JobError
from schedd.protocol import topics
from schedd.protocol.topics import JobId
from schedd.transport import frames
from tests.images import saved, scene
from tests.support import assert_same, child_running, connect, metric, model, serving, until

WIDE = 2100  # its JSON replies go through the codec process
PICTURES = [scene(32, 32, seed) for seed in range(2)]
WORKLOADS = {
    "see": model("vision", (1, 32, 32, 3), "uint8", "image", image={"resize": "stretch"}),
    "wide": model("mlp", (WIDE, 1), args={"width": 1, "depth": 1}),
}


@pytest.fixture(scope="module")
def daemon(mosquitto):
    with serving(mosquitto, WORKLOADS) as daemon:
        yield daemon


@contextlib.contextmanager
def codec_held_up(daemon):
    codec = child_running(daemon, "schedd.daemon.frontend.codec.process")
    codec.suspend()
    try:
        yield
    finally:
        codec.resume()


@contextlib.contextmanager
def plain_socket(client):
    with socket.socket(socket.AF_UNIX) as sock:
        sock.connect(client.status.socket.removeprefix("unix://"))
        yield sock


def frame(daemon, workload, job, encoding, payload=b""):
    topic = topics.job_topic(daemon.node, JobId(workload, "rude", job), encoding)
    return frames.head(topic, len(payload)) + payload


async def settled(client):
    with pytest.raises(JobError, match="expected a workload"):
        await client.infer("none")


async def test_a_codec_process_that_dies_idle_fails_no_job(daemon):
    async with connect(daemon, url="unix://") as client:
        expected = await client.infer_image("see", saved(PICTURES[0]))
        codec = child_running(daemon, "schedd.daemon.frontend.codec.process")
        codec.kill()
        await until(lambda: not codec.is_running())
        await settled(client)
        assert_same(await client.infer_image("see", saved(PICTURES[0])), expected)
    assert "the codec process was killed by signal 9" in daemon.log


async def test_an_image_given_up_while_it_is_decoded_spoils_no_other(daemon):
    async with connect(daemon, url="unix://") as client:
        expected = await client.infer("see", image=np.asarray(PICTURES[1])[None])
        before = metric(daemon, "schedd_jobs_total", workload="see")
        with codec_held_up(daemon):
            with plain_socket(client) as rude:
                rude.sendall(frame(daemon, "see", "gone", "image", saved(PICTURES[0])))
                await asyncio.sleep(0.2)
            await until(lambda: metric(daemon, "schedd_jobs_total", workload="see") > before)
            file = saved(PICTURES[1])
            jobs = [asyncio.create_task(client.infer_image("see", file)) for _ in range(8)]
            await asyncio.sleep(0)
            await settled(client)
        for result in await asyncio.gather(*jobs):
            assert_same(result, expected)


async def test_an_image_expires_on_time_while_the_codec_is_busy(daemon):
    async with connect(daemon, url="unix://") as client:
        with codec_held_up(daemon), pytest.raises(JobError) as error:
            await client.infer_image("see", saved(PICTURES[0]), deadline_ms=100, timeout_s=10)
    assert error.value.status == "expired"


def test_no_process_has_to_grow_its_table_of_descriptors_under_a_job(daemon):
    process = psutil.Process(daemon.process.pid)
    client = "from schedd.client import Client; Client(); print(open('/proc/self/status').read())"
    statuses = [Path(f"/proc/{p.pid}/status").read_text() for p in (process, *process.children())]
    statuses.append(subprocess.check_output([sys.executable, "-c", client], text=True))
    assert len(statuses) >= 5
    assert all(int(status.partition("FDSize:")[2].split()[0]) >= 1024 for status in statuses)
    soft, hard = process.rlimit(psutil.RLIMIT_NOFILE)
    assert soft == hard


async def test_unread_results_do_not_use_up_the_daemons_descriptors(daemon):
    payload = json.dumps({"inputs": {"x": [[1]] * WIDE}}).encode()
    process = psutil.Process(daemon.process.pid)
    async with connect(daemon, url="unix://") as client:
        with plain_socket(client) as rude:
            before, descriptors = (
                metric(daemon, "schedd_jobs_total", workload="wide"),
                process.num_fds(),
            )
            for job in range(1, 601):
                rude.sendall(frame(daemon, "wide", f"unread-{job}", "json", payload))
                if job % 20 == 0:
                    await until(
                        lambda n=before + job: (
                            metric(daemon, "schedd_jobs_total", workload="wide") >= n
                        )
                    )
            assert process.num_fds() < descriptors + 200


async def test_a_socket_client_cancels_no_job_of_another_connection(daemon):
    async with connect(daemon, "rude", url="unix://") as client:
        with codec_held_up(daemon), plain_socket(client) as rude:
            job = asyncio.create_task(client.infer_image("see", saved(PICTURES[0])))
            await asyncio.sleep(0)
            await settled(client)
            before = metric(daemon, "schedd_jobs_total")
            rude.sendall(frame(daemon, "see", "*", "cancel") + frame(daemon, "none", "j", "json"))
            await until(lambda: metric(daemon, "schedd_jobs_total") > before)
        assert (await job)["scores"].shape == (1, 5)


async def test_payloads_that_stall_half_sent_do_not_shut_a_workload(daemon):
    topic = topics.job_topic(daemon.node, JobId("see", "rude", "{}"), "image")
    async with connect(daemon, url="unix://") as client:
        with contextlib.ExitStack() as stack:
            for job in range(4):
                rude = stack.enter_context(plain_socket(client))
                rude.sendall(frames.head(topic.format(f"stalled-{job}"), 64 * 2**20) + b"\xff")
            async with asyncio.timeout(30):
                await asyncio.sleep(0.5)
                while True:
                    with contextlib.suppress(JobError):
                        result = await client.infer_image("see", saved(PICTURES[0]))
                        break
                    await asyncio.sleep(0.5)
    assert result["scores"].shape == (1, 5)
