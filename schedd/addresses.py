"""Names and network addresses, shared by the config and the client."""

import ipaddress
import re
import socket
from typing import NamedTuple
from urllib.parse import urlsplit

DEFAULT_BROKER = "mqtt://127.0.0.1:1883"
# Safe as a topic level, a file name and a metric label alike.
NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
NAME_RULE = "1 to 64 letters, digits, '_' or '-'"


def check_name(name: str) -> str:
    if not NAME.fullmatch(name):
        raise ValueError(f"{name!r} cannot be a name: use {NAME_RULE}")
    return name


def default_node() -> str:
    return socket.gethostname().partition(".")[0]


class Address(NamedTuple):
    host: str
    port: int
    tls: bool = False

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    @property
    def family(self) -> socket.AddressFamily:
        return socket.AF_INET6 if ":" in self.host else socket.AF_INET

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def broker_address(url: str) -> Address:
    parts = urlsplit(url)
    if "@" in url:
        raise ValueError("a URL gets logged, so it cannot hold credentials: give them apart")
    if parts.scheme not in ("mqtt", "mqtts") or not parts.hostname:
        raise ValueError(
            f"{url!r} is not a broker URL: write mqtt://HOST:PORT or mqtts://HOST:PORT"
        )
    tls = parts.scheme == "mqtts"
    return Address(parts.hostname, parts.port or (8883 if tls else 1883), tls)


def listen_address(text: str) -> Address:
    parts = urlsplit(f"//{text}")
    if not parts.hostname or not parts.port:
        raise ValueError(f"{text!r} is not an address: write HOST:PORT, such as 127.0.0.1:9464")
    return Address(parts.hostname, parts.port)
