"""Answers KServe's routes, and gives each outcome its HTTP status."""

import asyncio
from contextlib import nullcontext
from http import HTTPStatus
from importlib.metadata import version

import numpy as np
from aiohttp import web

from schedd.bridges.kserve import messages, metadata
from schedd.bridges.kserve.messages import JSON_LENGTH
from schedd.bridges.kserve.sequences import Sequences
from schedd.bridges.listener import error_response, json_response
from schedd.bridges.upstream import Upstream, most_bytes, refused
from schedd.client import JobError, Unavailable
from schedd.protocol.messages import BadInput, Reason
from schedd.tensors import total_bytes

MAX_HELD_BYTES = 512 << 20
SILENCE_S = 10  # in the middle of a request's body
_EXTENSIONS = ["binary_tensor_data", "classification", "model_configuration", "sequence"]
_STATUSES: dict[str, HTTPStatus] = {
    Reason.BAD_INPUT: HTTPStatus.BAD_REQUEST,
    Reason.UNKNOWN_WORKLOAD: HTTPStatus.NOT_FOUND,
    Reason.STATE_LOST: HTTPStatus.CONFLICT,
    Reason.SUPERSEDED: HTTPStatus.CONFLICT,
    Reason.QUEUE_FULL: HTTPStatus.TOO_MANY_REQUESTS,
    Reason.OVER_RATE: HTTPStatus.TOO_MANY_REQUESTS,
    Reason.TOO_MANY_SOURCES: HTTPStatus.TOO_MANY_REQUESTS,
    Reason.TOO_LATE: HTTPStatus.GATEWAY_TIMEOUT,
    Reason.DEADLINE: HTTPStatus.GATEWAY_TIMEOUT,
}


def status_for(error: JobError) -> HTTPStatus:
    if error.status == "failed":
        return HTTPStatus.INTERNAL_SERVER_ERROR
    return _STATUSES.get(error.reason, HTTPStatus.SERVICE_UNAVAILABLE)


class KServe:
    def __init__(self, upstream: Upstream) -> None:
        self._upstream, self._sequences = upstream, Sequences(upstream)
        self._about = {"name": "schedd", "version": version("schedd"), "extensions": _EXTENSIONS}
        self._held: dict[int, int] = {}  # the bytes of each open request, by its id
        self._held_in_all = 0

    async def handle(self, request: web.BaseRequest) -> web.Response:
        try:
            return await self._route(request)
        except BadInput as error:
            return error_response(HTTPStatus.BAD_REQUEST, refused(Reason.BAD_INPUT, str(error)))
        except JobError as error:
            return error_response(status_for(error), error)
        except Unavailable as error:
            return error_response(HTTPStatus.SERVICE_UNAVAILABLE, error)
        except web.HTTPError as error:
            response = error_response(error.status, error.text)
            response.force_close()  # the rest of its body is still to come
            return response
        finally:
            self._held_in_all -= self._held.pop(id(request), 0)

    async def stop(self) -> None:
        """Each request ends by itself."""

    async def _route(self, request: web.BaseRequest) -> web.Response:
        path = request.path.strip("/").split("/")
        if path[:2] == ["v2", "models"] and path[3:4] == ["versions"] and path[4:]:
            if path[4] != metadata.VERSION:
                detail = f"each model has only version {metadata.VERSION}"
                raise refused(Reason.UNKNOWN_WORKLOAD, detail)
            del path[3:5]
        match "GET" if request.method == "HEAD" else request.method, *path:
            case "POST", "v2", "models", name, "infer":
                return await self._infer(name, request)
            case "GET", "v2":
                return json_response(self._about)
            case "GET", "v2", "health", "live":
                return json_response({"live": True})
            case "GET", "v2", "health", "ready":
                return self._readiness()
            case "GET", "v2", "models", name, "ready":
                return self._readiness(name)
            case "GET", "v2", "models", name:
                return json_response(metadata.model_metadata(name, self._upstream.loaded(name)))
            case "GET", "v2", "models", name, "config":
                return json_response(metadata.model_config(name, self._upstream.loaded(name)))
            case "POST", "v2", "repository", "index":
                workloads = self._upstream.status.workloads.items()
                return json_response(
                    [metadata.index_entry(*each) for each in workloads if each[1].kind == "model"]
                )
        problem = f"schedd does not serve {request.method} {request.path}"
        return error_response(HTTPStatus.NOT_FOUND, problem)

    def _readiness(self, name: str | None = None) -> web.Response:
        """The protocol says no with a status in the 400s."""
        try:
            status = self._upstream.status
            admitted = (each for each in status.workloads.values() if each.partition)
            wanted = [self._upstream.workload(name)] if name else admitted
            ready = status.state != "draining" and all(each.ready for each in wanted)
        except Unavailable:
            ready = False
        document = {"ready": ready, **({"name": name} if name else {})}
        return json_response(document, HTTPStatus.OK if ready else HTTPStatus.BAD_REQUEST)

    async def _infer(self, name: str, http: web.BaseRequest) -> web.Response:
        served = self._upstream.answering(name)
        chunks = await self._read(http, most_bytes(served))
        text, pieces = messages.split(chunks, http.headers.get(JSON_LENGTH))
        caller, nbytes = self._upstream.shared_caller(name), sum(map(len, pieces))
        fits = nbytes <= total_bytes(served.signature.room)  # or it is not worth keeping room for
        with caller.buffer(nbytes) if fits else nullcontext(np.empty(nbytes, np.uint8)) as binary:
            if pieces:
                np.concatenate(pieces, out=binary)
            del chunks, pieces
            request, inputs = messages.decode_request(text, binary, served)
            asked = request.parameters
            if served.stateful:
                result = await self._sequences.step(name, inputs, asked)
            else:
                result = await caller.infer(inputs, deadline_ms=asked.deadline_ms, seed=asked.seed)
        head, tails = messages.encode_response(name, request, result)
        if not tails:
            return web.Response(body=head, content_type="application/json")
        headers = {JSON_LENGTH: str(len(head)), "Content-Type": "application/octet-stream"}
        return web.Response(body=b"".join([head, *tails]), headers=headers)

    async def _read(self, request: web.BaseRequest, limit: int) -> list[bytes]:
        """Counts the body as it comes, since a chunked or compressed one does not say its size."""
        content, stated, size = request.content, request.content_length or 0, 0
        chunks: list[bytes] = []
        if stated <= limit and request.headers.get("Expect", "").lower() == "100-continue":
            await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        while max(size, stated) <= limit:
            if self._held_in_all > max(size, MAX_HELD_BYTES):
                raise web.HTTPTooManyRequests(text="too many bytes of requests are open")
            if content.at_eof():
                return chunks
            try:
                if not (chunk := content.read_nowait()):
                    async with asyncio.timeout(SILENCE_S):
                        chunk = await content.readany()
            except TimeoutError:
                raise web.HTTPRequestTimeout(text=f"nothing came for {SILENCE_S} s") from None
            except web.RequestPayloadError as error:
                raise web.HTTPBadRequest(text=f"the body cannot be read: {error}") from None
            chunks.append(chunk)
            self._held[id(request)] = size = size + len(chunk)
            self._held_in_all += len(chunk)
        problem = f"a request for this model may take {limit} bytes"
        raise web.HTTPRequestEntityTooLarge(limit, max(size, stated), text=problem)
