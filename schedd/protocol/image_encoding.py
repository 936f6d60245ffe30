"""`image`: a JPEG or PNG as it is, resized and normalised as the workload's config declares."""

from typing import Any

import msgspec

from schedd.config.image import ImageConfig
from schedd.protocol import json_encoding
from schedd.protocol.image_conversion import conversion_of
from schedd.protocol.image_files import ImageFile
from schedd.protocol.inputs import Files
from schedd.protocol.messages import BadInput, Bytes, Options, Request, describe_inputs, parse_json
from schedd.signature import Signature
from schedd.tensors import Array

_UNDECLARED = ImageConfig()
_INPUTS = msgspec.json.Decoder(dict[str, Any])


def decode_request(
    payload: bytes,
    signature: Signature,
    config: ImageConfig | None,
    others: str = "{}",
    *,
    streams: bool = False,
    quickly: bool = False,
) -> Request:
    """The picture fills the one input that `others`, the `inputs` of a `json` request, lacks.

    `quickly` raises NeedsCodec for a picture that its job does not decode itself.
    """
    given = parse_json(others.encode(), _INPUTS, "inputs as a JSON object")
    filled = {*given, *signature.placements}
    if len(missing := [name for name in signature.inputs if name not in filled]) != 1:
        raise BadInput(
            f"an image fills one input; this model takes {describe_inputs(signature)}: give any "
            "others after 'image?inputs=', or send the files in another encoding"
        )

    def read(files: Files) -> dict[str, Array]:
        made = (to_inputs(name, file, signature, config) for name, file in files.items())
        return {name: array for each in made for name, array in each.items()}

    return json_encoding.request_of(
        Options(), given | {missing[0]: payload}, signature, streams, None if quickly else read
    )


def to_inputs(
    name: str, payload: Bytes, signature: Signature, config: ImageConfig | None
) -> dict[str, Array]:
    """That input, and its placement if it has one."""
    file, table = ImageFile(bytes(payload)), config.for_input(name) if config else _UNDECLARED
    conversion = conversion_of(name, file, signature, table)
    made = {name: conversion.tensor(file)}
    if picture := signature.pictures.get(name):
        made[picture.placement] = conversion.placement
    return made
