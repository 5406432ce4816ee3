"""Checkpoints: the whole state of a run in one file, with a fingerprint of what was being run."""

import dataclasses
import math
import os
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxadapt import storage
from jaxadapt.engines import hosts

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
    def open(cls, path: str | os.PathLike[str]) -> "Checkpoint":
        """Read the file if there is one."""
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"checkpoint must be the path of a file, got {path!r}")
        # Absolute, so that a change of directory during the run does not move the file.
        path = os.path.abspath(os.path.expanduser(path))
        folder = os.path.dirname(path)
        if os.path.isdir(path) or not os.path.isdir(folder) or not os.access(folder, os.W_OK):
            raise ValueError(f"checkpoint={path!r} must name a file in a folder that is writable")
        path = hosts.own_path(path)
        contents = storage.load(path) if os.path.exists(path) else Contents([])
        sound = isinstance(contents, Contents) and isinstance(contents.runs, list)
        if not sound or not all(map(_is_sound, contents.runs)):
            raise ValueError(f"checkpoint={path!r} holds something else; choose another path")
        return cls(path, contents.runs, Clock())

    def at(self, place: int) -> "Checkpoint":
        """The place of another of a study's runs."""
        return dataclasses.replace(self, place=place)

    def refuse(self, reason: str) -> ValueError:
        """The error for a file that cannot be resumed."""
        return ValueError(
            f"checkpoint={self.path!r} {reason}. Delete it to start afresh, or choose another path."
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
        storage.save(self.path, Contents(self.runs))
        self.clock.written = time.monotonic()
        # A lone slow write, on a busy disk, should not put off all the later ones.
        self.clock.cost = min(self.clock.written - began, 2 * self.clock.cost or math.inf)


def _is_sound(saved: Any) -> bool:
    return (
        isinstance(saved, Saved)
        and list(map(type, saved)) == [dict, str, int, int, list, dict]
        and all(isinstance(digest, str) for digest in saved.fingerprint.values())
        and saved.step >= 0
    )
