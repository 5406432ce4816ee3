"""What `fit` and `minimize` return."""

import dataclasses
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxadapt import storage
from jaxadapt.search.status import ADVICE, UNMOVED_ADVICE, VALIDATION_ADVICE, WORSE_ADVICE, Status
from jaxadapt.storage.pickles import moved
from jaxadapt.trees import Tree, is_array, is_traced, static

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Result:
    """The outcome of every restart, along a leading axis. Print it for advice.

    Attributes:
        params: Each restart's parameters. Leaves that are not arrays stay as they were.
        loss: What ``params`` score: on all the data, or on fresh keys if the objective is noisy.
        status: A `Status` for each restart.
        steps: How many steps each took.
        evaluations: Calls of the objective, or in `fit` losses of single patterns. Passes made only
            for the target, the history, validation or the final score do not count.
        history: ``"step"``, ``"loss"``, ``"validation_loss"`` if there is one, and each metric.
        ranking: What picks the winner: the loss, the validation loss, or for a noisy objective a
            second score on keys that all restarts share.
        method: The name of the method that ran, such as ``"hybrid"``.
        first_evaluations: How many of a restart's evaluations went on scoring its start.
    """

    params: Tree
    loss: Array
    status: Array
    steps: Array
    evaluations: Any
    history: dict[str, Array]
    ranking: Array
    method: str | None = static(default=None)
    first_evaluations: int | None = static(default=None)

    @property
    def best_index(self) -> Any:
        """The restart that won. A loss that is not finite never wins."""
        xp: Any = jnp if is_traced(self.loss) else np
        usable = xp.isfinite(xp.asarray(self.ranking)) & xp.isfinite(xp.asarray(self.loss))
        if xp is np and not usable.any(-1).all():
            raise ValueError(f"no restart has a finite loss, so there is no best one.\n{self}")
        return xp.where(usable, xp.asarray(self.ranking), np.inf).argmin(-1)

    def _of_best(self, tree: Tree) -> Tree:
        index = self.best_index
        place = (*np.indices(index.shape), index)  # A caller's vmap puts more axes in front.
        return jax.tree.map(
            lambda leaf: leaf[place] if is_array(leaf) and leaf.ndim >= len(place) else leaf, tree
        )

    @property
    def best(self) -> Tree:
        """The winner's parameters."""
        return self._of_best(self.params)

    @property
    def best_loss(self) -> Array:
        """The winner's loss."""
        return self._of_best(self.loss)

    def curves(self, metric: str = "loss") -> tuple[np.ndarray, np.ndarray]:
        """The evaluations at each record, and a metric's values there, for each restart.

        If the steps of a restart vary in cost, each is taken at their mean.
        """
        if metric not in self.history:
            raise ValueError(f"metric must be one of {list(self.history)}, got {metric!r}")
        spent, steps = np.asarray(self.evaluations)[:, None], np.asarray(self.steps)[:, None]
        first: Any = self.first_evaluations
        if (
            first is None
        ):  # From a file of format 1, in which a scored start cost as much as a step.
            scored = np.all(spent % (steps + 1) == 0) and np.any(spent % np.maximum(steps, 1))
            first = spent // (steps + 1) * scored
        cost = (spent - first) / np.maximum(steps, 1)
        return first + np.asarray(self.history["step"]) * cost, np.asarray(self.history[metric])

    def plot(self, metric: str = "loss", *, ax: Axes | None = None, label: Any = None) -> Axes:
        """Draw the median of a metric over the restarts, with quartiles, against evaluations."""
        from jaxadapt.studies import plots

        series = {metric if label is None else label: self.curves(metric)}
        return plots.learning_curves(series, ylabel=metric, ax=ax)

    def plot_solved(self, *, ax: Axes | None = None, label: Any = "restarts") -> Axes:
        """Draw the share of restarts that had reached the target, against evaluations."""
        from jaxadapt.studies import plots

        solved = np.asarray(self.status) == Status.TARGET
        return plots.share_solved({label: (self.evaluations, solved)}, ax=ax)

    def __repr__(self) -> str:
        if not isinstance(self.loss, Array | np.ndarray) or is_traced(self.loss):
            return f"Result(loss={self.loss!r})"
        loss, status = np.asarray(self.loss), np.asarray(self.status)
        lines = [
            f"Result of {loss.size:,} restart{'s' * (loss.size != 1)}"
            f"{f' of {self.method}' if self.method else ''}, with a median of "
            f"{np.median(self.steps):,.0f} steps and {np.median(self.evaluations):,.0f} evaluations"
        ]
        validated = "validation_loss" in self.history
        finite = np.isfinite(loss) & np.isfinite(np.asarray(self.ranking))
        if loss.ndim == 1 and finite.any():
            median = np.median(np.where(finite, loss, np.inf))
            winner = self.best_index
            lines.append(f"  loss: best {loss[winner]:.4g}, median {median:.4g}")
            if validated:
                lines[-1] += (
                    f"; the best has the lowest validation loss, {self.ranking[winner]:.4g}"
                )
        advice = ADVICE | VALIDATION_ADVICE if validated else ADVICE
        first = np.asarray(self.history["loss"])[..., 0]
        spent = (status == Status.BUDGET) & (np.asarray(self.steps) > 0)
        worse, unmoved = spent & (loss > first), spent & (loss == first)
        groups = [(kind, (status == kind) & ~worse & ~unmoved, advice[kind]) for kind in Status]
        groups += [(Status.BUDGET, worse, WORSE_ADVICE), (Status.BUDGET, unmoved, UNMOVED_ADVICE)]
        for kind, members, text in sorted(groups, key=lambda group: group[0]):
            if members.any():
                lines.append(f"  {members.sum():,} {kind.name}: {text}")
        return "\n".join(lines)


storage.register(
    Result,
    "Result",
    as_saved=(
        "loss",
        "status",
        "steps",
        "evaluations",
        "history",
        "ranking",
        "method",
        "first_evaluations",
    ),
)
moved("jaxadapt.running.result", Result=Result)
