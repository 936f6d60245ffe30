"""The MQTT connection that the client and the daemon share, and its loop of retries."""

import asyncio
import contextlib
import select
import socket

import pytest

from schedd.transport import reconnect
from schedd.transport.addresses import broker_address
from schedd.transport.credentials import Broker
from schedd.transport.mqtt import MqttConnection
from schedd.transport.mqtt_session import Will
from tests.support import until


@contextlib.asynccontextmanager
async def connected(broker, name, on_message=lambda *_: None, **options):
    """It listens to the topic of its own name."""
    where = Broker(broker_address(broker.url))
    connection = MqttConnection(where, name, [name], on_message, lambda: None, qos=1, **options)
    connection.start()
    try:
        await until(lambda: connection.connected)
        yield connection
    finally:
        await connection.close()


async def test_a_connection_lost_with_a_write_pending_leaves_no_descriptor_watched(mosquitto):
    errors, loop = [], asyncio.get_running_loop()
    loop.set_exception_handler(lambda _, error: errors.append(error))
    async with connected(mosquitto, "pending") as connection:
        lost, descriptor = connection.socket, connection.socket.fileno()
        while not connection._session._paho.want_write():
            connection.publish("unused", bytes(2**20))
        lost.shutdown(socket.SHUT_RDWR)
        while lost.fileno() >= 0:
            await asyncio.sleep(0)
        assert not (loop.remove_reader(descriptor) or loop.remove_writer(descriptor))
        await until(lambda: connection.connected and connection.socket is not lost)
    assert errors == []


async def test_closing_sends_what_is_queued_and_only_a_loss_sends_the_will(mosquitto):
    heard, will = [], Will("listener", b"gone")
    async with connected(mosquitto, "listener", lambda _, each: heard.append(each.payload)):
        async with connected(mosquitto, "clean", will=will) as clean:
            clean.publish("listener", bytes(2**20))
            clean.publish("listener", b"last")
        await until(lambda: b"last" in heard)
        async with connected(mosquitto, "lost", will=will) as lost:
            lost.socket.shutdown(socket.SHUT_RDWR)
            await until(lambda: b"gone" in heard)
    assert heard == [bytes(2**20), b"last", b"gone"]


async def test_a_handler_may_publish_and_raise_without_losing_the_connection(mosquitto):
    heard = []

    def echo(connection, message):
        heard.append(message.payload)
        if message.payload == b"ping":
            connection.publish("echo", b"pong", qos=1)
            raise ValueError("a fault in the handler")

    async with connected(mosquitto, "echo", echo) as connection:
        first = connection.socket
        connection.publish("echo", b"ping", qos=1)
        await until(lambda: heard == [b"ping", b"pong"])
        assert connection.socket is first


async def test_a_warmed_broker_answers_and_its_connection_goes_on(mosquitto):
    heard = []
    async with connected(mosquitto, "warmed", lambda _, each: heard.append(each)) as connection:
        connection.warm()
        assert select.select([connection.socket], [], [], 30)[0]
        connection.publish("warmed", b"next")
        await until(lambda: heard)
    assert [message.payload for message in heard] == [b"next"]


async def test_the_back_off_doubles_to_a_limit_and_starts_again_after_a_connection(monkeypatch):
    attempts, failures, delays = iter([False] * 7 + [True, False]), [], []

    async def serve():
        if (connects := next(attempts, None)) is None:
            raise asyncio.CancelledError
        if not connects:
            raise ConnectionRefusedError

    async def sleep(delay):
        delays.append(delay)

    monkeypatch.setattr(asyncio, "sleep", sleep)
    with pytest.raises(asyncio.CancelledError):
        await reconnect.stay_connected(serve, failures.append)
    assert (delays, len(failures)) == ([0.05, 0.1, 0.2, 0.4, 0.8, 1, 1, 0.05, 0.1], 8)
