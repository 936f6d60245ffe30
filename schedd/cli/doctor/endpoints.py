"""The broker, the socket and the metrics address."""

import asyncio
import grp
import os
from collections.abc import Iterator, Mapping

from schedd.cli.common.broker import Measured, measure
from schedd.cli.doctor.payloads import Payload, check_packet_limit
from schedd.cli.doctor.results import Finding
from schedd.config import Config
from schedd.errors import ScheddError
from schedd.transport.addresses import why_not_free

_LONGEST_SOCKET_PATH = 107  # bytes, in sockaddr_un
_HELD_BACK_MS = 20  # Linux delays an acknowledgement by 40


def check_broker(
    config: Config, payloads: Mapping[str, Payload | None], *, running: bool
) -> Iterator[Finding]:
    broker = config.broker
    if broker.embedded and not running:
        if problem := why_not_free(broker.address):
            mend = f'to use a broker that is there, write [broker] with only url = "{broker.url}"'
            yield Finding(
                "broker", "fail", f"schedd cannot run one at {broker.url}: {problem}", mend
            )
        else:
            yield Finding("broker", "ok", f"schedd will run its own at {broker.url}")
        return
    try:
        measured = asyncio.run(measure(broker.connection(), config.node))
    except ScheddError as error:
        mend = "start the broker, and check the url, user, password and certificates in [broker]"
        yield Finding("broker", "fail", str(error), mend)
        return
    yield Finding("broker", "ok", f"{broker.url} answers in {measured.round_trip_ms:.2f} ms")
    yield _check_nagle(measured)
    yield check_packet_limit(measured.packet_limit, payloads)


def _check_nagle(measured: Measured) -> Finding:
    detail = f"two small messages together take {measured.pair_ms:.2f} ms"
    if measured.pair_ms - measured.round_trip_ms < _HELD_BACK_MS:
        return Finding("Nagle", "ok", f"off: {detail}")
    mend = "add `set_tcp_nodelay true` to mosquitto.conf, and restart it"
    return Finding("Nagle", "fail", f"the broker holds small messages back: {detail}", mend)


def check_socket(config: Config) -> Finding:
    path, group = config.socket.path, config.socket.group
    if group:
        try:
            is_member = grp.getgrnam(group).gr_gid in (os.getegid(), *os.getgroups())
        except KeyError:
            return Finding("socket", "fail", f"there is no group {group!r}", "run `sudo groupadd`")
        if os.geteuid() and not is_member:
            mend = "add the daemon's user to it, if that is this one"
            return Finding("socket", "warn", f"this user is not in {group!r}", mend)
    if not path:
        return Finding("socket", "ok", "it goes at the node's usual path")
    if len(bytes(path)) > _LONGEST_SOCKET_PATH:
        problem = f"it is longer than {_LONGEST_SOCKET_PATH} bytes"
    elif not os.access(path.parent, os.W_OK | os.X_OK):
        problem = "its folder is missing, or this user may not write to it"
    elif path.exists() and not path.is_socket():
        problem = "another file is there"
    else:
        return Finding("socket", "ok", f"{path} is free")
    detail = f"schedd cannot listen on {path}: {problem}"
    return Finding("socket", "fail", detail, "set socket.path to another place")


def check_metrics(config: Config) -> Finding:
    address = config.metrics.address
    if problem := why_not_free(address):
        detail = f"schedd cannot listen on {address}: {problem}"
        return Finding("metrics", "fail", detail, "set metrics.listen to another address")
    return Finding("metrics", "ok", f"{address} is free")
