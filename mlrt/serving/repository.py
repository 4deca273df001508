"""Keeps a catalog in step with a folder that is laid out as NAME/VERSION/, like Triton's.

Each model is served at its highest version that loads. The folder is polled, since notifications
do not work on network file systems. A version is loaded once two scans in a row find the same
files, and is used only if they are still the same afterwards. One that fails is tried again when
its files change.
"""

from __future__ import annotations

import asyncio
import gc
import logging
import os
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import TypeAlias

import attrs

from mlrt.errors import Error, InputError, ProgramError
from mlrt.serving.errors import one_line
from mlrt.serving.models import IdleVersion, Model, check_name
from mlrt.serving.service import Service
from mlrt_ops.host.garbage import trim_heap

POLL_INTERVAL_S = 0.5
# What a version's folder may hold, in order of preference: a .mlrt file is usually compiled from
# one of the others.
_MODEL_FILES = (
    "model.mlrt",
    "model.onnx",
    "model.tflite",
    "model.mlir",
    "model.savedmodel",
    "saved_model.pb",
    "saved_model.pbtxt",
)
_MAX_VERSION_DIGITS = 20
_log = logging.getLogger("mlrt")

# The path, inode, size and time of the last change of each file under a folder.
_Fingerprint: TypeAlias = frozenset[tuple[str, int, int, int]]
Loader: TypeAlias = Callable[[str, str, Path], Model]  # From a name, a version and a model's file.


@attrs.define
class _History:
    """What earlier scans found of one model. The dicts are by version."""

    served: tuple[int, _Fingerprint] | None = None
    seen: dict[int, _Fingerprint] = attrs.Factory(dict)
    failed: dict[int, tuple[_Fingerprint, str]] = attrs.Factory(dict)  # With the reason.


class Repository:
    """The folder `root`, whose models `service` serves. Making one loads them, and blocks."""

    def __init__(self, root: Path, service: Service, load: Loader, interval_s: float) -> None:
        self._root, self._service, self._load, self._interval_s = root, service, load, interval_s
        self._catalog = service.catalog
        self._reserved = set(self._catalog.served)  # The models that come from elsewhere.
        self._histories: dict[str, _History] = {}
        self._retired: list[weakref.ref[Model]] = []
        self._warnings: set[str] = set()
        self._earlier_warnings: set[str] = set()
        self._watcher: asyncio.Task[None] | None = None
        try:
            names = _folders(root)
        except OSError as error:
            raise InputError(f"cannot read the repository {root}: {error.strerror}") from None
        if both := self._reserved.intersection(names):
            raise InputError(f"model {min(both)!r} is given by name, and is in the repository too")
        self.scan(settle=False)

    def watch(self) -> None:
        """Make sure that a task on the running event loop scans the folder."""
        if self._watcher is None or self._watcher.done():
            self._watcher = asyncio.create_task(self._poll())

    async def _poll(self) -> None:
        while True:
            await asyncio.sleep(self._interval_s)
            try:
                await asyncio.to_thread(self.scan)
            except Exception:  # The task must go on, or new versions would go unnoticed for good.
                _log.exception("the scan of the repository failed")

    def scan(self, settle: bool = True) -> None:
        """Load what is new, and drop what is gone. With `settle`, new files wait a scan."""
        self._earlier_warnings, self._warnings = self._warnings, set()
        try:
            names = _folders(self._root)
        except OSError as error:  # Perhaps a mount is away for a moment, so the models stay.
            self._warn(f"cannot read the repository {self._root}: {error.strerror}")
            return
        for name in self._histories.keys() - set(names):
            del self._histories[name], self._catalog.idle[name]
            self._replace(name, None)
        for name in names:
            try:
                self._scan_model(name, settle)
            except (OSError, InputError) as error:
                self._warn(f"{self._root / name} is skipped: {error}")
        self._free_retired()

    def _scan_model(self, name: str, settle: bool) -> None:
        check_name(name)
        if name in self._reserved:
            raise InputError("a model of that name is served from elsewhere")
        versions = self._versions(name)
        history = self._histories.setdefault(name, _History())
        idle = {
            n: IdleVersion(str(n), "UNAVAILABLE", "another version is served") for n in versions
        }
        self._catalog.idle.setdefault(name, [])
        seen, history.seen = history.seen, {}
        history.failed = {n: failure for n, failure in history.failed.items() if n in versions}
        for number, folder in versions.items():
            files = history.seen[number] = _fingerprint(folder)
            if history.served != (number, files) and not _has_failed(history, number, files):
                idle[number] = IdleVersion(str(number), "LOADING", "its files are changing")
                if settle and seen.get(number) != files:
                    break
                idle[number] = IdleVersion(str(number), "LOADING", "it is being loaded")
                self._publish(name, history, idle)
                self._try_version(name, number, folder, history)
            if history.served == (number, files):
                del idle[number]
            elif _has_failed(history, number, files):
                idle[number] = IdleVersion(str(number), "UNAVAILABLE", history.failed[number][1])
            if history.served and history.served[0] == number:  # Even if its new files are broken.
                break
        self._publish(name, history, idle)

    def _versions(self, name: str) -> dict[int, Path]:
        """Return the folders of a model's versions, the highest first."""
        folder = self._root / name
        if (folder / "config.pbtxt").exists():
            self._warn(f"{folder / 'config.pbtxt'} is not read: mlrt goes by the model itself")
        versions = {
            int(text): folder / text
            for text in _folders(folder)
            if text.isascii() and text.isdigit() and len(text) <= _MAX_VERSION_DIGITS
        }
        return dict(sorted(versions.items(), reverse=True))

    def _try_version(self, name: str, number: int, folder: Path, history: _History) -> None:
        """Load a version and serve it, or else note and report why it cannot be served."""
        files = history.seen[number]
        try:
            model = self._load(name, str(number), _model_path(folder))
        except Exception as error:  # Whatever a new file does to an importer, the old one serves.
            reason = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
            # Clients see the reason, but not where the repository is.
            history.failed[number] = files, reason.replace(f"{self._root}{os.sep}", "")
            self._service.metrics.load_failures.labels(name).inc()
            _log.error("%s", one_line(f"version {number} of {name} cannot be served: {reason}"))
            return
        if _fingerprint(folder) == files:
            history.served = number, files
            self._replace(name, model)

    def _publish(self, name: str, history: _History, idle: dict[int, IdleVersion]) -> None:
        if not (idle or history.served):
            idle = {0: IdleVersion("", "UNAVAILABLE", "it has no folder with a version's number")}
        self._catalog.idle[name] = list(idle.values())

    def _replace(self, name: str, model: Model | None) -> None:
        """Give new requests to `model`. Those under way keep the version that they began with."""
        if (old := self._catalog.served.get(name)) is not None:
            self._retired.append(weakref.ref(old))
        if model is None:
            self._catalog.served.pop(name, None)
            _log.info("%s is no longer served", name)
        else:
            self._catalog.served[name] = model
            _log.info("serving version %s of %s", model.version, name)

    def _free_retired(self) -> None:
        """Collect the programs whose last request has ended. Cycles would keep their weights."""
        in_use = [model for model in self._retired if model() is not None]
        if len(in_use) < len(self._retired):
            self._retired = in_use
            gc.collect()
            trim_heap()

    def _warn(self, message: str) -> None:
        """Log `message`, unless the last scan had it too."""
        if message not in self._earlier_warnings:
            _log.warning("%s", one_line(message))
        self._warnings.add(message)


def _has_failed(history: _History, number: int, files: _Fingerprint) -> bool:
    return number in history.failed and history.failed[number][0] == files


def _folders(parent: Path) -> list[str]:
    """Return the names of the folders in `parent`, but for hidden ones."""
    with os.scandir(parent) as entries:
        return sorted(entry.name for entry in entries if entry.name[0] != "." and entry.is_dir())


def _fingerprint(folder: Path) -> _Fingerprint:
    files = set()
    for parent, _, names in os.walk(folder, followlinks=True):
        for path in (os.path.join(parent, name) for name in names):
            try:
                status = os.stat(path)
            except FileNotFoundError:  # Just deleted, or a link to nothing.
                continue
            files.add((path, status.st_ino, status.st_size, status.st_ctime_ns))
    return frozenset(files)


def _model_path(folder: Path) -> Path:
    """Return what to load from a version's folder."""
    present = {name.lower(): name for name in os.listdir(folder)}
    for name in _MODEL_FILES:
        if name in present:
            return folder if name.startswith("saved_model") else folder / present[name]
    raise ProgramError(f"{folder} has none of {', '.join(_MODEL_FILES)}")
