"""The helper's process."""

import gc
import logging
import os
import socket
import sys
from pathlib import Path

import msgspec

from schedd.config.image import ImageConfig
from schedd.daemon.frontend.codec.messages import (
    MAX_BYTES,
    Answer,
    Broken,
    Decoded,
    DecodeJson,
    Done,
    EncodeJson,
    Rejected,
    Task,
    Wake,
    decode_task,
)
from schedd.protocol import image_encoding, json_encoding, segments, tensors_encoding
from schedd.protocol.messages import MAX_DETAIL_LENGTH, BadInput
from schedd.system.logs import log_to_stderr
from schedd.system.processes import begin_as_child

log = logging.getLogger("schedd.helper")


def _perform(task: Task) -> Answer:
    if isinstance(task, Wake):
        return Done()
    with Path(task.path).open("r+b") as spool:
        payload = spool.read()
        spool.seek(0)
        if isinstance(task, EncodeJson):
            spool.write(json_encoding.encode_reply(tensors_encoding.decode_reply(payload)))
            spool.truncate()
            return Done()
        if isinstance(task, DecodeJson):
            request = json_encoding.decode_request(payload, task.signature, streams=task.streams)
        else:
            config = ImageConfig.model_validate_json(task.config) if task.config else None
            request = image_encoding.decode_request(payload, task.signature, config)
        offsets, end = segments.write_packed(spool.fileno(), request.inputs)
        spool.truncate(end)
    request.options.boot_id = request.options.boot_id and request.options.boot_id[:64]
    placed = dict(zip(request.inputs, offsets, strict=True))
    return Decoded(request.options, placed, request.variant, request.params)


def _serve(channel: socket.socket) -> None:
    channel.setblocking(True)
    while packet := channel.recv(MAX_BYTES):
        answer: Answer
        gc.disable()  # walking the lists of a JSON tensor as they are made would double its time
        try:
            answer = _perform(decode_task(packet))
        except BadInput as error:
            answer = Rejected(str(error)[:MAX_DETAIL_LENGTH])
        except Exception as error:
            log.exception("a payload could not be converted")
            answer = Broken(repr(error)[:MAX_DETAIL_LENGTH])
        channel.send(msgspec.msgpack.encode(answer))
        gc.enable()


if __name__ == "__main__":
    begin_as_child()
    log_to_stderr("helper")
    os.nice(int(sys.argv[3]))
    _serve(socket.socket(fileno=int(sys.argv[2])))
