"""The progress bar."""

import math
import sys
import time
from collections.abc import Callable
from typing import Any

_DELAY = 2.0


class Progress:
    """A bar that appears at once, never, or (``None``) once someone is kept waiting."""

    def __init__(self, wanted: bool | None, steps: int) -> None:
        watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
        self._enabled = watched if wanted is None else wanted
        self._due = time.monotonic() + (_DELAY if wanted is None else 0)
        self._steps = steps
        self._bar: Any = None

    def show(self, step: int, loss: Callable[[], float]) -> None:
        """Move the bar to a step, with the lowest loss that was last recorded."""
        if not self._enabled or time.monotonic() < self._due:
            return
        if self._bar is None:
            from tqdm import tqdm

            self._bar = tqdm(total=self._steps, initial=step, unit="step")
        if math.isfinite(lowest := loss()):
            self._bar.set_postfix_str(f"loss={lowest:.4g}", refresh=False)
        self._bar.update(step - self._bar.n)

    def close(self) -> None:
        """Leave the terminal tidy."""
        if self._bar is not None:
            self._bar.close()
