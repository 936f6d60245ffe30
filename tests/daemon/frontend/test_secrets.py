"""TLS is verified by the daemon and the client alike, and no password is ever shown."""

import signal

import msgspec
import pytest

from schedd.client import Unavailable
from schedd.config import load_config
from schedd.errors import ScheddError
from tests.secured import (
    PASSWORDS,
    SecuredMosquitto,
    client_of,
    daemon_with,
    make_certificate,
    readiness,
    run,
    wait_ready,
)
from tests.support import eventually, external, get, schedd, until

WORKLOADS = {"render": external(10)}
SECRET = PASSWORDS["schedd"]
UNTRUSTED = [
    pytest.param("127.0.0.1", "other-ca", "CERTIFICATE_VERIFY_FAILED", id="wrong authority"),
    pytest.param("127.0.0.1", None, "CERTIFICATE_VERIFY_FAILED", id="the system's authorities"),
    pytest.param("localhost", "ca", "Hostname mismatch", id="wrong host name"),
]


@pytest.fixture(scope="module")
def broker(tmp_path_factory):
    with SecuredMosquitto(tmp_path_factory.mktemp("mosquitto")) as broker:
        yield broker


@pytest.fixture(scope="module")
def certifying_broker(tmp_path_factory):
    with SecuredMosquitto(tmp_path_factory.mktemp("mosquitto"), client_certificates=True) as broker:
        for user in ("schedd", "planner"):
            make_certificate(broker.certs, user, signed_by="ca")
        make_certificate(broker.certs, "camera", signed_by="other-ca")
        yield broker


@pytest.fixture(params=["file", "environment"])
def password_keys(request, tmp_path, monkeypatch):
    def keys(password):
        if request.param == "environment":
            monkeypatch.setenv("ROBOT_PASSWORD", password)
            return {"username": "schedd", "password_env": "ROBOT_PASSWORD"}
        (tmp_path / "password").write_bytes(f"\ufeff{password}\r\n".encode())
        return {"username": "schedd", "password_file": str(tmp_path / "password")}

    return keys


def over_tls(broker, host="127.0.0.1", authority="ca"):
    trust = {"ca_file": str(broker.certs / f"{authority}.pem")} if authority else {}
    return {"url": f"mqtts://{host}:{broker.tls_port}", **trust}


def shown_by(daemon):
    pages = (get(daemon, path)[1] for path in ("/metrics", "/healthz", "/readyz"))
    plan = schedd("plan", daemon.config_path, "--json")
    return "".join([*pages, plan.stdout, plan.stderr, daemon.log])


async def test_a_password_works_and_is_never_shown(broker, password_keys):
    with daemon_with(over_tls(broker) | password_keys(SECRET), WORKLOADS) as daemon:
        wait_ready(daemon)
        async with client_of(daemon, "planner", tls=broker.trusting()) as client:
            async with client.hold("render") as grant:
                assert grant.hold_ms == 10
            shown = shown_by(daemon)
            with daemon.config_path.open("r+") as config:
                text = config.read().replace("[broker]", f'[broker]\npassword = "{SECRET}"')
                config.seek(0)
                config.write(text)
            daemon.process.send_signal(signal.SIGHUP)
            await until(lambda: client.status.reload)
            status = msgspec.json.encode(client.status).decode()
        assert "broker.password: unknown key" in status
        assert SECRET not in shown + status + shown_by(daemon)


def test_a_wrong_password_is_named_and_not_shown(broker, password_keys):
    with daemon_with(over_tls(broker) | password_keys("mistyped"), WORKLOADS) as daemon:
        eventually(lambda: "Not authorized" in daemon.log)
        assert readiness(daemon)[0] == 503
        assert "mistyped" not in shown_by(daemon)


@pytest.mark.parametrize(
    "line",
    [
        'broker = "mqtts://robot:{}@host"',
        'broker.url = ["mqtts://robot:{}@host"]',
        'broker.url = "robot:{}@host"',
        'broker = {{ username = "robot", password = "{}" }}',
    ],
)
def test_a_password_in_the_wrong_place_is_not_repeated(tmp_path, line):
    (tmp_path / "robot.toml").write_text(line.format(SECRET))
    with pytest.raises(ScheddError, match="broker") as error:
        load_config(tmp_path / "robot.toml")
    assert SECRET not in str(error.value)


@pytest.mark.parametrize(("host", "authority", "cause"), UNTRUSTED)
async def test_a_broker_that_is_not_proven_gets_no_password(
    broker, tmp_path, host, authority, cause
):
    (tmp_path / "password").write_text(SECRET)
    keys = {"username": "schedd", "password_file": str(tmp_path / "password")}
    with daemon_with(over_tls(broker, host, authority) | keys, WORKLOADS) as daemon:
        await until(lambda: cause in daemon.log)
        assert readiness(daemon)[0] == 503
        tls = broker.trusting(authority) if authority else None
        async with client_of(daemon, "planner", tls=tls) as client:
            with pytest.raises(Unavailable, match=cause) as error:
                await client.wait_ready(2)
    assert PASSWORDS["planner"] not in str(error.value)


def certified(broker, key="schedd.key"):
    files = {"cert_file": broker.certs / "schedd.pem", "key_file": broker.certs / key}
    return over_tls(broker) | {name: str(path) for name, path in files.items()}


async def test_a_client_certificate_stands_for_a_user(certifying_broker):
    broker = certifying_broker

    def client(user, certificate):
        tls = broker.trusting(certificate=certificate)
        return client_of(daemon, user, username=None, password=None, tls=tls)

    with daemon_with(certified(broker), WORKLOADS) as daemon:
        wait_ready(daemon)
        async with client("planner", "planner") as planner, planner.hold("render") as grant:
            assert grant.hold_ms == 10
        for certificate in (None, "camera"):
            async with client("camera", certificate) as stranger:
                with pytest.raises(Unavailable, match="client certificate"):
                    await stranger.wait_ready(8)


def test_a_key_that_needs_a_passphrase_stops_the_start_with_its_cause(certifying_broker):
    certs = certifying_broker.certs
    locking = ["-aes256", "-passout", "pass:phrase", "-out", certs / "locked.key"]
    run("openssl", "pkey", "-in", certs / "schedd.key", *locking)
    with daemon_with(certified(certifying_broker, "locked.key"), WORKLOADS) as daemon:
        assert daemon.process.wait(60) == 1
        assert "broker.key_file" in daemon.log and "passphrase" in daemon.log


@pytest.mark.parametrize("host", ["0.0.0.0", "[::]", "192.0.2.1", "robot.example"])
def test_the_embedded_broker_is_for_loopback_only(tmp_path, host):
    (tmp_path / "robot.toml").write_text(f'broker = {{ url = "mqtt://{host}", embedded = true }}')
    with pytest.raises(ScheddError, match="on loopback only"):
        load_config(tmp_path / "robot.toml")
