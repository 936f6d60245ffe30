"""Through a broker that anyone may use, a job shows that its sender can open its segments."""

import json
import os
import uuid
from pathlib import Path

import numpy as np
import pytest

from schedd.client import JobRefused
from schedd.trials.soak.models import write_model
from tests.support import connect, raw_client, serving

SHAPE = (4,)
STRANGER = 61_001
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs files of other users")


@pytest.fixture(scope="module")
def daemon(mosquitto, tmp_path_factory):
    """It logs in, but the broker asks no one to."""
    folder = tmp_path_factory.mktemp("proofs")
    (folder / "password").write_text("unchecked")
    login = {"username": "schedd", "password_file": str(folder / "password")}
    workloads = {"double": {"model": write_model(folder / "double.onnx", 2, SHAPE)}}
    with serving(None, workloads, broker={"url": mosquitto.url, **login}) as daemon:
        yield daemon


class Sender:
    """It has the segments `frame` and `reply`, and follows the protocol's page."""

    def __init__(self, raw):
        self.raw, self.start = raw, f"schedd.{raw.daemon.node}.{raw.name}."
        for name, content in {"frame": b"\1\2\3\4", "reply": bytes(16), "reply.proof": b""}.items():
            self.path(name).write_bytes(content)
            self.path(name).chmod(0o600)

    def path(self, name):
        return Path("/dev/shm", self.start + name)

    def prove(self, payload):
        job = uuid.uuid4().hex
        topic = f"schedd/{self.raw.daemon.node}/jobs/double/{self.raw.name}/{job}/shm"
        self.path("reply.proof").write_text(f"{topic}\n{payload}")
        return job

    async def ask(self, payload, job=None):
        reply = await self.raw.ask("double", "shm", payload, job=job)
        written = np.fromfile(self.path("reply"), np.int32).tolist()
        if reply["status"] == "ok":
            return written
        assert (reply["reason"], written) == ("bad_input", [0] * 4)
        return reply["detail"]


@pytest.fixture
async def sender(daemon):
    async with raw_client(daemon) as raw:
        yield (sender := Sender(raw))
    for path in Path("/dev/shm").glob(f"{sender.start}*"):
        path.unlink()


def request(frame="frame", **outputs):
    handle = {"segment": frame, "dtype": "uint8", "shape": SHAPE}
    return json.dumps({"inputs": {"x": handle}, "outputs": {"segment": "reply", **outputs}})


async def test_a_proof_is_good_for_its_own_message_alone(sender):
    assert "holds something else" in await sender.ask(request())
    job = sender.prove(request())
    assert "holds something else" in await sender.ask(request())
    assert "holds something else" in await sender.ask(request(offset=4), job)
    assert await sender.ask(request(), job) == [2, 4, 6, 8]


async def test_a_proof_is_good_once(sender):
    job = sender.prove(request("later"))
    assert "No such file" in await sender.ask(request("later"), job)  # so its id is free again
    sender.path("frame").rename(sender.path("later"))
    assert "used before" in await sender.ask(request("later"), job)


async def test_the_client_withdraws_the_proof_of_a_job_that_was_refused_unread(daemon):
    async with connect(daemon, "careful") as client:
        with pytest.raises(JobRefused, match="unknown_workload"):
            await client.infer("absent", x=np.ones(SHAPE, np.uint8), encoding="shm")
        (proof,) = Path("/dev/shm").glob(f"schedd.{daemon.node}.careful.*.proof")
        assert proof.read_bytes().startswith(b"\0chedd/")


@as_root
@pytest.mark.parametrize("anothers", ["frame", "reply", "reply.proof"])
async def test_a_proof_covers_only_its_owners_segments(sender, anothers):
    os.chown(sender.path(anothers), STRANGER, -1)
    assert "belong to the sender" in await sender.ask(request(), sender.prove(request()))


@pytest.mark.parametrize(
    ("proof", "frame", "reply", "runs"),
    [
        (0o644, 0o600, 0o600, True),
        (0o660, 0o640, 0o660, True),
        (0o660, 0o600, 0o660, False),
        (0o660, 0o660, 0o640, False),
        (0o666, 0o660, 0o660, False),
    ],
)
async def test_whoever_can_write_a_proof_must_be_able_to_open_the_segments(
    sender, proof, frame, reply, runs
):
    for name, mode in {"reply.proof": proof, "frame": frame, "reply": reply}.items():
        sender.path(name).chmod(mode)
    outcome = await sender.ask(request(), sender.prove(request()))
    assert outcome == [2, 4, 6, 8] if runs else "open to all who" in outcome
