"""Who may use the embedded broker, and what keeps its memory bounded."""

import contextlib
import grp
import os
import pwd
import socket
import struct
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from schedd.daemon.frontend.broker.amqtt_process import MAX_RETAINED, MAX_SUBSCRIPTIONS
from schedd.daemon.frontend.broker.connections import MAX_CONNECTIONS
from schedd.system.descriptors import lift_descriptor_limit
from schedd.transport import access, mqtt_session
from schedd.transport.addresses import Address, broker_address
from schedd.trials.daemon import free_port
from tests.support import child_running, connect, eventually, external, serving

MIB = 1 << 20
CONNECT, CONNACK, PUBLISH, SUBSCRIBE, SUBACK, PING, PONG, DISCONNECT = 1, 2, 3, 8, 9, 12, 13, 14
NOBODY = pwd.getpwnam("nobody")
STRANGER, OWNER = 61001, 61002  # in no user database
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as other users")


def text(value):
    return struct.pack("!H", len(value)) + value.encode()


def packet(kind, body=b"", flags=0):
    size, length = len(body), b""
    while size > 127:
        size, length = size >> 7, length + bytes([size & 127 | 128])
    return bytes([kind << 4 | flags]) + length + bytes([size]) + body


class Mqtt(contextlib.AbstractContextManager):
    """A client that reads only when it is told to, and acknowledges nothing."""

    def __init__(self, address, name="", *, clean=True):
        self.socket = socket.create_connection(address[:2], timeout=60)
        self._reader = self.socket.makefile("rb")
        self.send(CONNECT, text("MQTT") + bytes([4, 2 * clean, 0, 0]) + text(name))
        kind, (self.resumed, code) = self.receive()
        assert (kind, code) == (CONNACK, 0)

    def send(self, *parts):
        self.socket.sendall(packet(*parts))

    def receive(self):
        kind, size, shift = self._reader.read(1)[0] >> 4, 0, 0
        while (byte := self._reader.read(1)[0]) > 127:
            size, shift = size | (byte & 127) << shift, shift + 7
        return kind, self._reader.read(size | byte << shift)

    def subscribe(self, *filters, qos=0):
        self.send(SUBSCRIBE, b"\0\1" + b"".join(text(f) + bytes([qos]) for f in filters), 2)
        kind, body = self.receive()
        assert kind == SUBACK
        return list(body[2:])

    def publish(self, topic, payload, *, retain=False):
        self.send(PUBLISH, text(topic) + payload, retain)

    def expect(self, topic, payload):
        assert self.receive() == (PUBLISH, text(topic) + payload)

    def until_pong(self):
        self.send(PING)
        return list(iter(self.receive, (PONG, b"")))

    def until_closed(self):
        with contextlib.suppress(ConnectionResetError):
            while self._reader.read(MIB):
                pass

    def __exit__(self, *_):
        self._reader.close()
        self.socket.close()


@contextlib.contextmanager
def broker_alone(folder, host="127.0.0.1", group="", runner=()):
    address, log = Address(host, free_port()), folder / "broker.log"
    module = "schedd.daemon.frontend.broker.amqtt_process"
    near, far = socket.socketpair()
    arguments = os.getpid(), far.fileno(), address, "node", group
    command = map(str, [*runner, sys.executable, "-m", module, *arguments])
    with far, log.open("w") as file:
        process = subprocess.Popen(command, stderr=file, pass_fds=[far.fileno()])
    with near, process:
        try:
            near.settimeout(60)
            near.recv(1)  # it closes its end once it listens
            assert process.poll() is None, log.read_text()
            yield address, process, log
        finally:
            process.kill()


class Watched:
    def __init__(self, address, process, log):
        self.address, self.process, self.log = address, process, log
        self._status = Path(f"/proc/{process.pid}/status")
        self._status.with_name("clear_refs").write_text("5")  # forgets the peak so far
        self._before = self._peak_mib()

    @property
    def growth_mib(self):
        return self._peak_mib() - self._before

    def _peak_mib(self):
        return int(self._status.read_text().partition("VmHWM:")[2].split()[0]) / 1024


@pytest.fixture
def broker(tmp_path):
    lift_descriptor_limit()
    with broker_alone(tmp_path) as running:
        yield Watched(*running)


def publish_as(uid, address, *, groups=(), version="mqttv311"):
    """What a stock client says. Nothing, if it is let in."""
    command = ["mosquitto_pub", "-h", address.host, "-p", str(address.port), "-V", version]
    who = {"user": uid, "group": uid, "extra_groups": groups, "cwd": "/"}
    done = subprocess.run(
        [*command, "-t", "t", "-m", str(uid), "-q", "1"], capture_output=True, timeout=60, **who
    )
    return done.stderr.decode().lower()


@needs_root
def test_a_daemon_lets_in_its_sockets_group_and_says_why_others_are_turned_away():
    group = grp.getgrgid(NOBODY.pw_gid).gr_name
    with serving(None, {"held": external(10)}, socket={"group": group}) as daemon:
        address = broker_address(daemon.url)
        assert not publish_as(NOBODY.pw_uid, address)
        assert "not authori" in publish_as(STRANGER, address)
        assert "not authori" in publish_as(STRANGER, address, version="mqttv5")
        assert f"`usermod -aG {group} {STRANGER}`" in daemon.log

        # A service may be given the group, which does not let in its user's other programs.
        assert not publish_as(STRANGER, address, groups=[NOBODY.pw_gid])
        who = {"user": STRANGER, "group": STRANGER, "extra_groups": [NOBODY.pw_gid]}
        with subprocess.Popen(["cat"], stdin=subprocess.PIPE, **who):
            assert "not authori" in publish_as(STRANGER, address)

        # The daemon's own connections are the oldest and the idlest, and they stay.
        lift_descriptor_limit()
        before = child_running(daemon, "schedd.daemon.frontend.broker.amqtt_process").pid
        with contextlib.ExitStack() as crowd:
            first, *_ = (crowd.enter_context(Mqtt(address)) for _ in range(MAX_CONNECTIONS))
            first.until_closed()
            daemon.wait_ready(60)
        assert child_running(daemon, "schedd.daemon.frontend.broker.amqtt_process").pid == before
        assert f"idlest of {MAX_CONNECTIONS}" in daemon.log
        assert f"disconnected 'schedd-{daemon.node}" not in daemon.log


@needs_root
@pytest.mark.parametrize(
    ("host", "reached_as"),
    [("127.0.0.1", "127.0.0.1"), ("::1", "::1"), ("127.0.0.1", "::ffff:127.0.0.1")],
)
def test_an_unprivileged_broker_that_sees_no_other_process_knows_its_users(
    tmp_path, host, reached_as
):
    # As the unit's ProtectProc does. The one capability reads a checkout in root's home.
    hidden = [
        "unshare",
        "-m",
        "sh",
        "-c",
        'mount -t proc -o hidepid=2 proc /proc && exec "$@"',
        "-",
    ]
    if subprocess.run([*hidden, "true"], capture_output=True).returncode:
        pytest.skip("this machine lets no test mount /proc")
    caps = [f"--{kind}-caps=+dac_read_search" for kind in ("inh", "ambient")]
    user = ["setpriv", f"--reuid={OWNER}", f"--regid={OWNER}", "--clear-groups", "--nnp", *caps]
    with broker_alone(tmp_path, host, runner=hidden + user) as (address, _, log):
        address = address._replace(host=reached_as)
        with Mqtt(address) as root:
            root.subscribe("t")
            assert "not authori" in publish_as(NOBODY.pw_uid, address)
            assert not publish_as(OWNER, address)
            root.expect("t", b"%d" % OWNER)
        assert "user nobody, who may not use the socket: set socket.group" in log.read_text()


def test_a_client_whose_user_is_not_known_is_turned_away():
    with socket.create_server(("127.0.0.1", 0)) as server:
        with socket.create_connection(server.getsockname()) as client:
            ends = client.getsockname(), server.getsockname()
            assert access.refusal(*ends, None) is None
        # The kernel now lists it as root's.
        assert "closed" in access.refusal(*ends, None)


@pytest.mark.parametrize("qos", [0, 1, 2])
def test_stopped_subscribers_are_disconnected_and_a_live_one_misses_nothing(broker, qos):
    with contextlib.ExitStack() as stack:
        *stopped, live = (stack.enter_context(Mqtt(broker.address, f"c{n}")) for n in range(4))
        for client in stopped:
            assert client.subscribe("frames", qos=qos) == [qos]
        live.subscribe("frames")
        for number in range(250):
            live.publish("frames", frame := bytes([number]) * MIB)
            live.expect("frames", frame)
        for client in stopped:
            client.until_closed()
    assert broker.growth_mib < 200
    assert "disconnected 'c0': over 64 MiB of messages were unread" in broker.log.read_text()


def test_a_message_that_is_not_acknowledged_does_not_keep_those_after_it(broker):
    with Mqtt(broker.address) as stopped, Mqtt(broker.address) as live:
        stopped.subscribe("rare", qos=1)
        live.subscribe("frames")
        for _ in range(200):
            live.publish("rare", b"")
            live.publish("frames", bytes(MIB))
            live.expect("frames", bytes(MIB))
    assert broker.growth_mib < 50


def test_a_message_larger_than_the_limit_on_unread_ones_arrives(broker):
    with Mqtt(broker.address) as client:
        client.subscribe("t")
        client.publish("t", bytes(80 * MIB))
        client.publish("t", b"next")
        client.expect("t", bytes(80 * MIB))
        client.expect("t", b"next")


def test_senders_that_stop_within_huge_packets_are_disconnected(broker):
    with contextlib.ExitStack() as stack:
        *senders, live = (stack.enter_context(Mqtt(broker.address)) for _ in range(4))
        for sender in senders:
            sender.socket.sendall(b"\x30\xff\xff\xff\x7f" + text("t"))
        eventually(lambda: "over 512 MiB of messages were held" in broker.log.read_text())
        assert live.until_pong() == []


def test_senders_wait_for_a_daemon_that_is_behind_and_small_messages_get_past(broker):
    large, count = bytes(2 * MIB), 150
    with (
        Mqtt(broker.address, "schedd-node") as relay,
        Mqtt(broker.address, "schedd-node.critical") as direct,
        Mqtt(broker.address) as flooder,
        Mqtt(broker.address) as critical,
    ):
        relay.subscribe("jobs/large")
        direct.subscribe("jobs/#")
        flood = threading.Thread(
            target=lambda: [flooder.publish("jobs/large", large) for _ in range(count)]
        )
        flood.start()
        eventually(lambda: broker.growth_mib > 60)
        flood.join(1)
        critical.publish("jobs/small", b"now")
        direct.expect("jobs/small", b"now")
        for _ in range(count):
            relay.expect("jobs/large", large)
        flood.join()
    assert broker.growth_mib < 120


def test_a_flood_of_small_messages_waits_in_its_senders_and_none_is_lost(broker):
    count, body = 2000, text("t") + bytes(8000)

    def flood():
        with Mqtt(broker.address) as sender:
            sender.socket.sendall(packet(PUBLISH, body) * count + packet(DISCONNECT))

    with Mqtt(broker.address) as listener:
        listener.subscribe("t")
        for _ in range(4):
            threading.Thread(target=flood).start()
        for _ in range(4 * count):
            assert listener.receive() == (PUBLISH, body)
    assert broker.growth_mib < 25


def test_nothing_is_kept_for_a_client_that_has_left(broker):
    with Mqtt(broker.address, "away", clean=False) as away:
        away.subscribe("t", qos=1)
    with Mqtt(broker.address, "rude", clean=False) as rude:
        rude.subscribe("t", qos=1)
        rude.publish("$not-allowed", b"")
        rude.until_closed()
    with Mqtt(broker.address) as sender:
        for _ in range(100):
            sender.publish("t", bytes(MIB))
        sender.until_pong()
    assert broker.growth_mib < 50
    with Mqtt(broker.address, "away", clean=False) as back:
        assert back.until_pong() == []


@pytest.mark.parametrize(("count", "size", "kept"), [(100, MIB, 31), (1100, 1, MAX_RETAINED)])
def test_retained_messages_are_bounded_and_leave_room_for_the_status(broker, count, size, kept):
    status = "schedd/node/status"
    with Mqtt(broker.address) as sender:
        sender.subscribe(status)
        for number in range(count):
            sender.publish(f"kept/{number}", bytes(size), retain=True)
        sender.publish(status, bytes(size), retain=True)
        sender.expect(status, bytes(size))
        with Mqtt(broker.address) as late:
            late.subscribe("kept/#")  # and it hears nothing of what the sender subscribed to
            for number in range(kept):
                late.expect(f"kept/{number}", bytes(size))
            late.subscribe(status)
            late.expect(status, bytes(size))
    assert "retaining no more than" in broker.log.read_text()


def test_a_clients_subscriptions_are_bounded(broker):
    with Mqtt(broker.address) as greedy, Mqtt(broker.address) as other:
        codes = greedy.subscribe(*map(str, range(MAX_SUBSCRIPTIONS + 1)))
        assert codes == [0] * MAX_SUBSCRIPTIONS + [0x80]
        assert other.subscribe("t") == [0]


async def test_a_client_goes_on_after_its_loop_was_blocked_for_long(monkeypatch):
    monkeypatch.setattr(mqtt_session, "KEEPALIVE_S", 3)
    with serving(None, {"holder": external(10)}) as daemon:
        async with connect(daemon) as client:
            time.sleep(1.6)
            async with client.hold("holder") as grant:
                assert grant.hold_ms == 10
