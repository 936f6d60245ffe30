"""Listens at the local socket's path, and again whenever its file is lost."""

import asyncio
import contextlib
import grp
import logging
import os
import socket
import stat
from collections.abc import Awaitable, Callable

from schedd.config import Config
from schedd.errors import ScheddError
from schedd.transport import addresses

log = logging.getLogger(__name__)
_OUT_OF_DESCRIPTORS_S = 0.1
_CHECK_S = 1


class SocketListener:
    def __init__(
        self, config: Config, on_connection: Callable[[socket.socket], Awaitable[None]]
    ) -> None:
        self._on_connection = on_connection
        self._group = config.socket.group
        self._file: os.stat_result | None = None
        self._why_not_back: str | None = None
        self.path = config.socket.path or addresses.socket_paths(config.node)[0]

    @property
    def problem(self) -> str | None:
        with contextlib.suppress(OSError):
            if not self._file or os.path.samestat(self.path.lstat(), self._file):
                return None
        return self._why_not_back or f"the socket {self.path} was removed or replaced"

    def start(self) -> None:
        self.group_id = self._group_id()  # besides the daemon's user, its members may connect
        self._listen()
        self._watching = asyncio.create_task(self._keep_listening())

    async def close(self) -> None:
        self._watching.cancel()
        self._accepting.cancel()
        await asyncio.wait([self._watching, self._accepting])
        if not self.problem:
            self.path.unlink(missing_ok=True)

    def _listen(self) -> None:
        listener = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        try:
            self._bind(listener)
            self._file = self.path.lstat()
        except (OSError, ScheddError) as error:
            listener.close()
            if isinstance(error, ScheddError):
                raise
            raise ScheddError(
                f"socket.path: cannot listen on {self.path}: {error.strerror or error}"
            ) from None
        listener.listen(socket.SOMAXCONN)  # only now can anyone connect
        self._accepting = asyncio.create_task(self._accept(listener))
        self._accepting.add_done_callback(lambda _: listener.close())

    async def _keep_listening(self) -> None:
        """Whatever cleans /tmp may take the file, and its folder too."""
        while True:
            await asyncio.sleep(_CHECK_S)
            accepting, why_not_back = self._accepting, None
            if self.problem:
                try:
                    self._listen()
                except ScheddError as error:
                    why_not_back = str(error)
                else:
                    accepting.cancel()
                    log.warning("the socket %s was lost; listening there again", self.path)
            if why_not_back and why_not_back != self._why_not_back:
                log.error("%s", why_not_back)
            self._why_not_back = why_not_back

    def _bind(self, listener: socket.socket) -> None:
        folder, group = self.path.parent, self.group_id
        if folder == addresses.user_folder():
            folder.mkdir(0o711, exist_ok=True)
            if not addresses.is_trusted(folder):
                raise OSError(f"{folder} is open to another user: remove it, or set a path")
            folder.chmod(0o711)  # whatever the umask, the socket's group must get through
        self._remove_if_stale()
        listener.bind(str(self.path))
        self.path.chmod(0o600)
        if group is not None:
            try:
                os.chown(self.path, -1, group)
            except PermissionError:
                self.path.unlink()
                raise ScheddError(
                    f"socket.group: the daemon's user is not in {self._group!r}: add it"
                ) from None
            self.path.chmod(0o660)

    def _group_id(self) -> int | None:
        if self._group is None:  # a service has a group of its own, and a user may not
            return os.getegid() if self.path.parent == addresses.SERVICE_FOLDER else None
        try:
            return grp.getgrnam(self._group).gr_gid
        except KeyError:
            raise ScheddError(f"socket.group: there is no group {self._group!r}") from None

    def _remove_if_stale(self) -> None:
        with contextlib.suppress(FileNotFoundError), socket.socket(socket.AF_UNIX) as probe:
            if not stat.S_ISSOCK(self.path.lstat().st_mode):
                raise OSError("another file is there")
            probe.setblocking(False)
            try:
                probe.connect(str(self.path))
            except ConnectionRefusedError:
                self.path.unlink()
                return
            except BlockingIOError:  # it is alive, and busy or stopped
                pass
            raise OSError("another daemon is serving there: stop it, or give this one another node")

    async def _accept(self, listener: socket.socket) -> None:
        while True:
            try:
                sock, _ = await asyncio.get_running_loop().sock_accept(listener)
            except OSError:
                await asyncio.sleep(_OUT_OF_DESCRIPTORS_S)
                continue
            await self._on_connection(sock)
            await asyncio.sleep(0)  # one in each iteration of the loop
