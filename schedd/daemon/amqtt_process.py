"""The embedded broker's process."""

import asyncio
import logging
import sys
from typing import Any

import uvloop
from amqtt.broker import Broker

from schedd.daemon.relay_messages import DIRECT_BYTES, DIRECT_SUFFIX
from schedd.system.processes import begin_as_child


class _Payload(bytes):
    def __repr__(self) -> str:
        return f"<{len(self)} bytes>"


class _Broker(Broker):  # type: ignore[misc]
    """amqtt 0.12, less three of its faults."""

    async def _broadcast_message(self, session: Any, topic: Any, data: Any, *rest: Any) -> None:
        # It would spell every payload out for a debug line, logged or not.
        await super()._broadcast_message(session, topic, _Payload(data or b""), *rest)

    async def _publish_retained_messages_for_subscription(self, wanted: Any, session: Any) -> None:
        # It would give each new client the retained messages of everyone's subscriptions.
        if any(subscriber is session for subscriber, _ in self._subscriptions.get(wanted[0], ())):
            await super()._publish_retained_messages_for_subscription(wanted, session)

    async def _client_message_loop(self, session: Any, handler: Any) -> None:
        if session.client_id.endswith(DIRECT_SUFFIX):
            _keep_to_small_packets(handler)
        # It would keep every past client's subscriptions, and match each message against them.
        await super()._client_message_loop(session, handler)
        if session.clean_session and self._sessions.get(session.client_id, [None])[0] is session:
            await self._delete_session(session.client_id)


def _keep_to_small_packets(handler: Any) -> None:
    """An MQTT 5 broker does this when the daemon asks."""
    publish = handler.mqtt_publish

    async def publish_if_small(topic: str, data: bytes, *rest: Any, **options: Any) -> None:
        if len(data) <= DIRECT_BYTES:
            await publish(topic, data, *rest, **options)

    handler.mqtt_publish = publish_if_small


async def _serve(bind: str) -> None:
    listeners = {"default": {"type": "tcp", "bind": bind}}
    anyone = {"amqtt.plugins.authentication.AnonymousAuthPlugin": {"allow_anonymous": True}}
    await _Broker({"listeners": listeners, "plugins": anyone}).start()
    await asyncio.Event().wait()


if __name__ == "__main__":
    begin_as_child()
    logging.disable()  # amqtt logs a client's every coming and going as an error
    uvloop.run(_serve(sys.argv[2]))
