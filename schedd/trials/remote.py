"""An object in a long-lived process of its own, whose async methods are called over a pipe."""

import asyncio
import contextlib
import multiprocessing
import os
import pkgutil
import signal
import time
import traceback
from collections.abc import Mapping
from multiprocessing.connection import Connection
from typing import Any, Self

import uvloop

from schedd.errors import ScheddError
from schedd.system.processes import describe_exit, tie_to_parent

_LEAVE_S = 15


class Remote:
    """`factory` names an async context manager as `module:name`. Only the child imports it."""

    def __init__(self, factory: str, *arguments: Any, env: Mapping[str, str] = {}) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(
            target=_main, args=(os.getpid(), theirs, factory, arguments, dict(env))
        )
        self._process.start()
        theirs.close()
        self._owed = ["start"]
        self._lost: str | None = None
        self._dismissed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.dismiss()
        self._process.join(_LEAVE_S)
        self._process.kill()
        self._process.join()
        self._pipe.close()

    def dismiss(self) -> None:
        """Does not wait, so that several can leave side by side."""
        if not self._dismissed:  # a second signal would cut its leaving short
            self._dismissed = True
            self._process.terminate()

    def tell(self, method: str, *arguments: Any) -> None:
        """Does not wait. Whatever goes wrong is raised by `answer`."""
        self._owed.append(method)
        with contextlib.suppress(OSError):
            self._pipe.send((method, arguments))

    def answer(self, timeout_s: float = 30) -> Any:
        """The result of the last order, or the first error among those not yet answered."""
        give_up, value, errors = time.monotonic() + timeout_s, None, []
        while self._owed and not self._lost:
            method = self._owed.pop(0)
            try:
                if not self._pipe.poll(max(0, give_up - time.monotonic())):
                    self._process.kill()  # it may be loading the device, or answer out of turn
                    self._lost = f"{method} did not end in {timeout_s:g} s"
                    break
                value, error = self._pipe.recv()
            except (EOFError, OSError):
                self._process.join(_LEAVE_S)
                self._lost = f"its process {describe_exit(self._process.exitcode or 0)}"
                break
            if error and method == "start":
                self._lost = error
            errors += [error] if error else []
        if errors or self._lost:
            raise ScheddError(errors[0] if errors else self._lost)
        return value

    def ask(self, method: str, *arguments: Any, timeout_s: float = 30) -> Any:
        self.tell(method, *arguments)
        return self.answer(timeout_s)


def _main(
    parent: int, pipe: Connection, factory: str, arguments: tuple[Any, ...], env: dict[str, str]
) -> None:
    tie_to_parent(parent, signal.SIGTERM)
    os.dup2(2, 1)  # what a model prints is no part of the command's result
    os.environ.update(env)

    async def serve() -> None:
        loop, task, ordered = asyncio.get_running_loop(), asyncio.current_task(), asyncio.Event()
        assert task is not None
        async with pkgutil.resolve_name(factory)(*arguments) as agent:
            loop.add_signal_handler(signal.SIGTERM, task.cancel)
            pipe.send((None, None))
            while True:
                loop.add_reader(pipe.fileno(), ordered.set)
                await ordered.wait()
                loop.remove_reader(pipe.fileno())
                ordered.clear()
                os.set_blocking(pipe.fileno(), True)  # watching it made it non-blocking
                method, given = pipe.recv()
                answer: tuple[Any, str | None]
                try:
                    answer = await getattr(agent, method)(*given), None
                except Exception as error:
                    answer = None, _explain(error)
                pipe.send(answer)

    try:
        uvloop.run(serve())
    except (asyncio.CancelledError, EOFError, ConnectionError):
        pass
    except Exception as error:
        pipe.send((None, _explain(error)))
    os._exit(0)  # a framework takes seconds to unload


def _explain(error: Exception) -> str:
    if isinstance(error, ScheddError):
        return str(error)
    traceback.print_exception(error)
    return f"{type(error).__name__}: {error}"
