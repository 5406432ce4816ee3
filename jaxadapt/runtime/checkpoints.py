"""Checkpoints: the whole state of a run in one file, with a fingerprint of what was being run."""

import contextlib
import dataclasses
import math
import os
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxadapt import storage
from jaxadapt.engines import hosts
from jaxadapt.storage.container import hidden_name

_SECONDS, _SHARE_OF_TIME = 1.5, 0.04  # A kill loses about the larger of these.
_SHARE_OF_COST = 0.04  # Unless the state is so large that writing would take more than this.


class Saved(NamedTuple):
    """One run's state between two steps."""

    fingerprint: dict[str, str]
    """A digest of each thing that decides the run's course."""
    engine: str
    block: int
    step: int
    state: list[np.ndarray]
    records: dict[str, np.ndarray]
    params: Any = None
    """Each restart's current parameters, for the user; format 1 lacks them."""


class Contents(NamedTuple):
    """A checkpoint file. A study keeps a run for each structure of method."""

    runs: list[Saved]


storage.register(Saved, "Checkpoint.run")
storage.register(Contents, "Checkpoint")


@dataclasses.dataclass
class Clock:
    """Says when a write is due."""

    began: float = dataclasses.field(default_factory=time.monotonic)
    written: float = dataclasses.field(default_factory=time.monotonic)
    cost: float = 0.0

    def remaining(self) -> float:
        """Seconds until the next write."""
        elapsed = self.written - self.began
        interval = max(_SECONDS, _SHARE_OF_TIME * elapsed, self.cost / _SHARE_OF_COST)
        return self.written + interval - time.monotonic()


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """One run's place in a checkpoint file."""

    path: str
    runs: list[Saved]
    clock: Clock
    place: int = 0

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> Checkpoint:
        """Read the file if there is one."""
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"checkpoint must be the path of a file, got {path!r}")
        # Absolute, so that a change of directory during the run does not move the file.
        path = os.path.abspath(os.path.expanduser(path))
        folder = os.path.dirname(path)
        if os.path.isdir(path) or not os.path.isdir(folder) or not os.access(folder, os.W_OK):
            raise ValueError(f"checkpoint={path!r} must name a file in a folder that is writable")
        checkpoint = cls(hosts.own_path(path), [], Clock())
        checkpoint._read()
        return checkpoint

    def _read(self) -> None:
        contents = storage.load(self.path) if os.path.exists(self.path) else Contents([])
        sound = isinstance(contents, Contents) and isinstance(contents.runs, list)
        if not sound or not all(map(_is_sound, contents.runs)):
            raise ValueError(f"checkpoint={self.path!r} holds something else; choose another path")
        self.runs[:] = contents.runs

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Keep other runs from the file, and read what any has written since it was opened."""
        import filelock

        lock = filelock.FileLock(f"{hidden_name(Path(self.path))}.lock")
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise ValueError(
                f"checkpoint={self.path!r} is in use by another run; give each its own path"
            ) from None
        try:
            if os.path.exists(self.path) and not self.clock.cost:  # Unless this call wrote it.
                self._read()
            yield
        finally:
            with contextlib.suppress(OSError):
                os.unlink(lock.lock_file)
            lock.release()

    def at(self, place: int) -> Checkpoint:
        """The place of another of a study's runs."""
        return dataclasses.replace(self, place=place)

    def refuse(self, reason: str) -> ValueError:
        """The error for a file that cannot be resumed."""
        return ValueError(
            f"checkpoint={self.path!r} {reason}. Delete it to start afresh, or choose another "
            f"path. Its parameters are ja.load(path).runs[{self.place}].params."
        )

    def resume(self, fingerprint: dict[str, str], steps: int) -> Saved | None:
        """What was saved of this very run, if anything."""
        if self.place >= len(self.runs):
            return None
        saved = self.runs[self.place]
        for name, value in fingerprint.items():
            if saved.fingerprint.get(name) != value:
                raise self.refuse(f"belongs to a run with {name}")
        if saved.step > steps:
            raise self.refuse(f"is at step {saved.step:,}, past the {steps:,} steps asked for")
        return saved

    def is_behind(self, step: int) -> bool:
        """Whether the file lacks this step."""
        return self.place >= len(self.runs) or self.runs[self.place].step < step

    def write(self, collect: Callable[[], Saved]) -> None:
        """Replace the file. The old one stays whole until the new one is."""
        began = time.monotonic()
        self.runs[self.place : self.place + 1] = [collect()]
        try:
            storage.save(self.path, Contents(self.runs))
        except OSError as error:  # The run itself is worth more than its checkpoint.
            warnings.warn(
                f"the run goes on without a new checkpoint. {error.strerror}", stacklevel=2
            )
        self.clock.written = time.monotonic()
        # A lone slow write, on a busy disk, should not put off all the later ones.
        self.clock.cost = min(self.clock.written - began, 2 * self.clock.cost or math.inf)


def _is_sound(saved: Any) -> bool:
    return (
        isinstance(saved, Saved)
        and list(map(type, saved[:6])) == [dict, str, int, int, list, dict]
        and all(isinstance(digest, str) for digest in saved.fingerprint.values())
        and saved.step >= 0
    )
