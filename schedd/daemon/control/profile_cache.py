"""Saved profiles: one JSON file for each model and setting, and one for each device's host."""

import contextlib
import hashlib
import logging
import os
from pathlib import Path
from typing import Literal, TypeAlias, TypeVar

import msgspec

from schedd.admission.profile import Profile, Times
from schedd.config import Config
from schedd.config.image import ImageConfig
from schedd.runtimes.base import Source

log = logging.getLogger(__name__)
Legs: TypeAlias = dict[str, Times]  # of a job's way in and out: the socket, and each broker
_Content = TypeVar("_Content")


class _Saved(msgspec.Struct):
    format: Literal[1]
    model: str
    setting: dict[str, object]
    profile: Profile


def model_key(source: Source) -> str:
    """Covers shapes, arguments, examples and the model's file, wherever that file lies. Blocks."""
    module = source.model.removeprefix("python:").partition(":")[0].replace(".", "/")
    is_code = source.model.startswith("python:")
    path = Path(source.folder, f"{module}.py" if is_code else source.model)
    identity = [source.model]
    if not source.steps and os.access(path, os.R_OK) and path.is_file():
        identity = [*identity[:is_code], _file_digest(path)]
    keys = (
        "sizes",
        "batched",
        "half",
        "compile",
        "example",
        "outputs",
        "context_tokens",
        "plugins",
    )
    options = [{key: value} for key in keys if (value := getattr(source, key))]
    if files := [path for path in source.samples.example.files() if os.access(path, os.R_OK)]:
        options.append({"example_files": [*map(_file_digest, files), source.image]})
    if source.image and ImageConfig.model_validate(source.image).is_in_worker:
        options.append({"image": source.image})
    options += [{"step": [each.name, each.feed, model_key(each.source)]} for each in source.steps]
    return _digest([identity, source.inputs, source.args, source.kernel, *options])


class ProfileStore:
    def __init__(self, config: Config) -> None:
        self._folder = config.admission.profile_dir
        with contextlib.suppress(RuntimeError):  # this user has no home folder
            cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
            self._folder = self._folder or cache / "schedd/profiles"

    def find(self, key: str, setting: dict[str, object]) -> Profile | None:
        saved = self._read(_name(key, setting), _Saved)
        return saved.profile if saved else None

    def find_all(self, key: str) -> list[Profile]:
        """In any setting, the newest first."""
        found = self._folder.glob(f"{key}-*.json") if self._folder else ()
        paths = sorted(found, key=lambda path: -path.stat().st_mtime)
        return [saved.profile for path in paths if (saved := self._read(path.name, _Saved))]

    def save(self, key: str, model: str, setting: dict[str, object], profile: Profile) -> None:
        self._write(_name(key, setting), _Saved(1, model, setting, profile))

    def find_legs(self, device: str) -> Legs:
        return self._read(_name("overhead", {"device": device}), Legs) or {}

    def save_legs(self, device: str, legs: Legs) -> None:
        self._write(_name("overhead", {"device": device}), legs)

    def _read(self, name: str, kind: type[_Content]) -> _Content | None:
        if not self._folder:
            return None
        try:
            return msgspec.json.decode((self._folder / name).read_bytes(), type=kind)
        except FileNotFoundError:
            return None
        except (OSError, msgspec.DecodeError) as error:
            log.warning("%s: ignoring this profile: %s", self._folder / name, error)
            return None

    def _write(self, name: str, content: object) -> None:
        try:
            if not self._folder:
                raise OSError("this user has no home folder")
            path = self._folder / name
            partial = path.with_suffix(f".{os.getpid()}")
            self._folder.mkdir(parents=True, exist_ok=True)
            partial.write_bytes(msgspec.json.encode(content))
            partial.replace(path)
        except OSError as error:
            log.warning("the profile was not saved (%s): set admission.profile_dir", error)


def _name(key: str, setting: dict[str, object]) -> str:
    return f"{key}-{_digest(setting)}.json"


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()[:16]
