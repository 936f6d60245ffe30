"""Frames over a socket, on the event loop that the daemon uses."""

import asyncio
import socket

import uvloop

from schedd.transport import frames


def test_a_peer_that_leaves_a_reply_unread_is_read_to_the_end_and_missed():
    async def topics_until_closed():
        ours, theirs = socket.socketpair()
        topics, closed = [], asyncio.Event()
        messages = frames.Messages(lambda topic, _: topics.append(topic))
        frames.Connection(ours, messages.head, messages.body, closed.set).send("status", b"")
        with theirs:
            theirs.sendall(frames.head("large", 40_000) + bytes(40_000) + frames.head("last", 0))
        await asyncio.wait_for(closed.wait(), 10)
        return topics

    assert uvloop.run(topics_until_closed()) == ["large", "last"]
