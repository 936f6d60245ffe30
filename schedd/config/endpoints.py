"""The [broker] and [socket] tables: the transports by which jobs come in."""

import os
from typing import Annotated, Self

from pydantic import model_validator

from schedd.config.fields import File, Section, parsed_by
from schedd.errors import ScheddError
from schedd.transport import addresses
from schedd.transport.credentials import Broker, Credentials


class BrokerConfig(Section):
    url: Annotated[str, parsed_by(addresses.broker_address)] = addresses.DEFAULT_BROKER
    embedded: bool = False
    username: str | None = None
    password_file: File | None = None
    password_env: str | None = None
    ca_file: File | None = None
    cert_file: File | None = None
    key_file: File | None = None

    @property
    def address(self) -> addresses.Address:
        return addresses.broker_address(self.url)

    def credentials(self) -> Credentials:
        """Reads the password. Raises ScheddError, naming the key at fault."""
        password = None
        if self.password_env and not (password := os.environ.get(self.password_env)):
            # Not quoted, in case the password itself was written there.
            raise ScheddError("broker.password_env: the variable that it names is not set")
        if self.password_file:
            try:
                password = self.password_file.read_text(encoding="utf-8-sig").rstrip("\n")
            except (OSError, UnicodeDecodeError) as error:
                why = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
                raise ScheddError(
                    f"broker.password_file: cannot use {self.password_file}: {why}"
                ) from None
        files = (
            str(file) if file else None for file in (self.ca_file, self.cert_file, self.key_file)
        )
        return Credentials(self.url, self.username, password, *files)

    def connection(self) -> Broker:
        return self.credentials().broker()

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.embedded and (self.address.tls or not self.address.is_loopback or self.username):
            raise ValueError(
                "the embedded broker has no TLS or passwords, so it serves mqtt:// on loopback "
                "only: use 127.0.0.1, or run Mosquitto and set embedded = false"
            )
        if not self.address.tls and (self.ca_file or self.cert_file or self.key_file):
            raise ValueError("certificates are used only over TLS: start url with mqtts://")
        if self.password_file and self.password_env:
            raise ValueError("password_file and password_env both give the password: keep one")
        if (self.password_file or self.password_env) and not self.username:
            key = "password_file" if self.password_file else "password_env"
            raise ValueError(f"{key} needs a username")
        if self.key_file and not self.cert_file:
            raise ValueError("key_file needs a cert_file")
        return self


class SocketConfig(Section):
    path: File | None = None
    group: str | None = None
