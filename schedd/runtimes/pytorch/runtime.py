"""PyTorch models: `python:module:factory`, `.pt2` files and TorchScript files."""

import inspect
import itertools
import pkgutil
import sys
from pathlib import Path
from typing import Any

import torch
from torch.export.passes import move_to_device_pass

from schedd.errors import ScheddError, users_line
from schedd.runtimes.base import Generative, Model, Source, Target
from schedd.runtimes.declared import settle_inputs
from schedd.runtimes.pytorch.arguments import signature_of
from schedd.runtimes.pytorch.calls import Call, entries, first_that_works
from schedd.runtimes.pytorch.device import prepare
from schedd.runtimes.pytorch.files import (
    input_names,
    is_script,
    promised_inputs,
    read_export,
    read_script,
    traced_inputs,
)
from schedd.runtimes.pytorch.generator import PythonGenerator, generator_of
from schedd.runtimes.pytorch.hidden_state import check_no_hidden_state
from schedd.runtimes.pytorch.model import Tensors, forward_model
from schedd.tensors import Specs


def load(source: Source, target: Target) -> Model | Generative:
    device, path = prepare(target), Path(source.folder, source.model)
    if source.model.startswith("python:"):
        return _from_factory(source, device)
    if not is_script(path):
        return _from_export(source, device)
    # A trace often runs at other shapes than its own, so the config's word comes first.
    inputs = source.inputs or settle_inputs(traced_inputs(path), source)
    return _from_python(read_script(path, device), inputs, source, device)


def call_factory(source: Source) -> Any:
    """A module, a generator function, another callable, or a policy."""
    sys.path.append(source.folder)
    try:
        factory = pkgutil.resolve_name(source.model.removeprefix("python:"))
    except (ImportError, AttributeError, ValueError) as error:
        if users_line(error):  # the module was found, and failed
            raise
        raise ScheddError(
            f"{error}: write python:module:factory, with the module installed or in {source.folder}"
        ) from None
    if inspect.isgeneratorfunction(factory):
        raise ScheddError("that is the generator itself: name a function that returns it")
    if isinstance(factory, torch.nn.Module) or not callable(factory):
        raise ScheddError(f"that is a {type(factory).__name__}: name a function that returns it")
    try:
        signature_of(factory).bind(**source.args)
    except TypeError as error:
        raise ScheddError(
            f"the factory cannot be called with args ({error}): correct them, or name a function "
            "that builds the model and returns it"
        ) from None
    made = factory(**source.args)
    if isinstance(made, type) or not entries(made):
        what = "a class" if isinstance(made, type) else type(made).__name__
        raise ScheddError(
            "the factory must return a torch.nn.Module with a forward(), another callable or an "
            f"object with infer(), not {what}: return the one to call, such as `model.predict`"
        )
    return made


def _from_factory(source: Source, device: torch.device) -> Model | Generative:
    def build() -> Model | Generative:
        return _from_python(call_factory(source), source.inputs, source, device)

    if not isinstance(model := build(), Generative):
        check_no_hidden_state(model, build, source.samples)
    return model


def _from_python(
    made: Any, inputs: Specs, source: Source, device: torch.device
) -> Model | Generative:
    streams = generator_of(made)
    if isinstance(made, torch.jit.ScriptModule):
        source.refuse("TorchScript", "compile")
    if isinstance(made, torch.nn.Module):
        _place(made, device)
        if streams and source.half:
            made.half()
    elif streams:
        source.refuse("a generator function, whose weights schedd cannot reach", "half")
    if streams:
        source.refuse("a generator", "batch", "compile", "outputs")
        return PythonGenerator(made, source, device)
    if not entries(made):
        raise ScheddError("it has no forward() or infer(): call it from a python:module:factory")
    if not inputs:
        raise ScheddError(
            "the model does not say what it takes, so declare each input, for example "
            'inputs.image = { dtype = "uint8", shape = [1, 224, 224, 3] }'
        )

    def serve(call: Call) -> Model:
        if not call.entry.is_module:
            source.refuse(
                f"{call.entry.name}(), which is not a module's forward", "half", "compile"
            )
        return forward_model(call.entry.function, call.run, inputs, source, device)

    return first_that_works(made, inputs, device, serve)


def _place(module: torch.nn.Module, device: torch.device) -> None:
    """Libraries override `to`: TorchRL's takes one argument, and a quantised model's refuses."""
    tensors = itertools.chain(module.parameters(), module.buffers())
    if {each.device.type for each in tensors} != {device.type}:
        module.to(device)
    module.eval()


def _from_export(source: Source, device: torch.device) -> Model:
    program = move_to_device_pass(read_export(Path(source.folder, source.model)), device)
    names = input_names(program, source.inputs)
    inputs = settle_inputs(promised_inputs(program, names), source)
    # Arguments that were not tensors at export are listed by their value.
    arguments = program.graph_signature.user_inputs
    module, structure = program.module(), program.call_spec.in_spec
    if source.half:  # the export asserts the dtypes that it saw
        assertion = torch.ops.aten._assert_tensor_metadata.default
        for node in module.graph.find_nodes(op="call_function", target=assertion):
            module.graph.erase_node(node)
        module.recompile()

    def forward(inputs: Tensors) -> Any:
        leaves = [inputs[names[a]] if isinstance(a, str) and a in names else a for a in arguments]
        args, kwargs = structure.unflatten(leaves)
        return module(*args, **kwargs)

    return forward_model(module, forward, inputs, source, device)
