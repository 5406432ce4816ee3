"""How a series is drawn: a colour means a method, and its settings differ by shade."""

import weakref
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.lines import Line2D

# The first four are Okabe and Ito's, which stay apart in colour blindness. None is a shade of
# another. Each further lap through them has its own dashes.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#555555", "#B59B00", "#6A3DC8")
_DASHES = ("-", "--", ":", "-.", (0, (8, 2)), (0, (4, 1.5, 1, 1.5, 1, 1.5)))
_MARKERS = "osDPX"
_PALEST, _DARKEST = 0.6, 0.5  # The shares of white and of black, beyond which the hue is lost.


class Look(NamedTuple):
    """One series' colour and shade."""

    hue: int
    """The number of its method."""
    shade: float = 0.0
    """From -1, the palest, to 1, the darkest."""
    family: str = ""
    """What a legend calls all the shades of this hue together."""

    @property
    def colour(self) -> tuple[float, float, float]:
        """Red, green and blue, from 0 to 1."""
        pure = np.array(list(bytes.fromhex(_COLOURS[self.hue % len(_COLOURS)][1:]))) / 255
        towards, most = (1, _PALEST) if self.shade < 0 else (0, _DARKEST)
        red, green, blue = (pure + (towards - pure) * most * abs(self.shade)).tolist()
        return red, green, blue

    @property
    def dashes(self) -> Any:
        """A matplotlib line style."""
        return _DASHES[self.hue // len(_COLOURS) % len(_DASHES)]

    @property
    def marker(self) -> str:
        """A matplotlib marker."""
        return _MARKERS[self.hue % len(_MARKERS)]


Looks = Mapping[Any, Look]

_DRAWN: weakref.WeakKeyDictionary[Line2D, Look] = weakref.WeakKeyDictionary()


def shades(hue: int, count: int, family: str) -> list[Look]:
    """The looks of one method's series, from pale to dark. A few stay near the pure colour."""
    reach = min(1.0, 0.6 * (count - 1))
    return [Look(hue, shade, family) for shade in np.linspace(-reach, reach, count).tolist()]


def drawn(ax: Axes) -> dict[Line2D, Look]:
    """The series that an Axes holds."""
    return {line: _DRAWN[line] for line in ax.get_lines() if line in _DRAWN}


def unused(ax: Axes, labels: Iterable[Any], looks: Looks | None) -> Looks:
    """``looks``, or else a hue for each label, moved past the hues that the Axes holds."""
    first = 1 + max((look.hue for look in drawn(ax).values()), default=-1)
    looks = looks or {label: Look(hue) for hue, label in enumerate(labels)}
    return {label: look._replace(hue=first + look.hue) for label, look in looks.items()}


def line(ax: Axes, label: Any, look: Look, x: np.ndarray, y: np.ndarray, **style: Any) -> None:
    """Draw a series, with a gap wherever it is not finite."""
    style = {"color": look.colour, "linestyle": look.dashes, "linewidth": 1.6, **style}
    (new,) = ax.plot(x, np.where(np.isfinite(y), y, np.nan), **style)
    new.set_label(str(label))
    _DRAWN[new] = look
