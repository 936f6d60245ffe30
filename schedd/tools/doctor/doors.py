"""The broker and the metrics address."""

import asyncio
from collections.abc import Iterator, Mapping

from schedd.config import Config
from schedd.errors import ScheddError
from schedd.tools.broker import Measured, measure
from schedd.tools.doctor.findings import Finding
from schedd.tools.doctor.payloads import Payload, check_packet_limit
from schedd.transport.addresses import why_not_free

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


def check_metrics(config: Config) -> Finding:
    address = config.metrics.address
    if problem := why_not_free(address):
        detail = f"schedd cannot listen on {address}: {problem}"
        return Finding("metrics", "fail", detail, "set metrics.listen to another address")
    return Finding("metrics", "ok", f"{address} is free")
