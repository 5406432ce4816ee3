"""What the two estimators share: their settings, and the course of `fit` and `partial_fit`."""

import abc
from numbers import Real
from typing import Any, ClassVar, NamedTuple, Self

import jax
import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state, check_scalar
from sklearn.utils.validation import check_is_fitted, validate_data

from jaxadapt.arguments import choice, whole_number
from jaxadapt.sklearn import drift, learner
from jaxadapt.sklearn.learner import ACTIVATIONS, METHODS, Progress, Rates, Recipe
from jaxadapt.sklearn.table import Table, scaling_of, standardised
from jaxadapt.tasks.scaling import Scaling
from jaxadapt.trees import plain

_BATCH, _LARGE_BATCH, _TRIAL_BATCH = 32, 128, 1024
_MANY_ROWS = 4096
# The shortest iteration. A pass over a small table is too few steps to judge progress by.
_FEWEST_STEPS, _FEWEST_TRIALS = 32, 256
_ROWS_FOR_SCALING = 32
_DECAY, _MANY_FEATURES = 16, 10


class Course(NamedTuple):
    """What `partial_fit` carries on from. It holds NumPy arrays only, so it pickles anywhere."""

    recipe: Recipe
    scaling: Scaling
    progress: Progress
    random: np.random.Generator
    rows: int
    """How many rows have been given."""
    first_rows: Table | None = None
    """All of them, for as long as they are too few to fix the scaling."""
    recent: Table | None = None
    """The rows since the scaling was last checked."""


class Attempt(NamedTuple):
    """How one restart ended."""

    merit: float
    """The validation score if there is one, or else minus the last loss."""
    progress: Progress
    losses: list[float]
    scores: list[float]


def _check_real(value: Any, argument: str, *, zero: bool = False, most: float = np.inf) -> None:
    check_scalar(value, argument, Real)
    if not (0 < value < most or (zero and value == 0)):
        raise ValueError(f"{argument} must lie in {'[' if zero else '('}0, {most}), got {value}")


class Estimator(BaseEstimator, abc.ABC):
    """A layered network that standardises its data. See `AdaptClassifier` for the settings."""

    _losses: ClassVar[tuple[str, ...]]

    @abc.abstractmethod
    def _outputs(self, table: Table) -> int:
        """The width of the last layer."""

    @abc.abstractmethod
    def _score(self, outputs: np.ndarray, table: Table) -> float:
        """What `score` would give, for the network's outputs on a table."""

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_course")

    def _check_settings(self) -> None:
        choice(self.activation, "activation", ACTIVATIONS)
        choice(self.method, "method", METHODS)
        choice(self.loss, "loss", self._losses)
        for name in ("max_iter", "n_iter_no_change", "restarts"):
            whole_number(getattr(self, name), name)
        _check_real(self.alpha, "alpha", zero=True)
        _check_real(self.tol, "tol", zero=True)
        _check_real(self.learning_rate_init, "learning_rate_init")
        _check_real(self.validation_fraction, "validation_fraction", most=1)
        check_scalar(self.early_stopping, "early_stopping", (bool, np.bool))
        if self.method == "backprop" and not learner.is_smooth(self.activation, self.loss):
            raise ValueError(
                f"method='backprop' has no gradient with activation={self.activation!r} and "
                f"loss={self.loss!r}; use method='auto', which needs none"
            )

    def _forget(self) -> None:
        """So that a `fit` that fails leaves no mixture of two models."""
        if self.__sklearn_is_fitted__():
            del self._course

    def _fit(self, table: Table) -> Self:
        random, held_out = self._generator(), None
        if self.early_stopping:
            table, held_out = table.split(random, self.validation_fraction)
        recipe, scaling = self._recipe(table), scaling_of(table)
        rows = standardised(table, scaling, recipe.sizes[0])
        if held_out is not None:
            held_out = standardised(held_out, scaling, recipe.sizes[0])
        attempts = (
            self._attempt(recipe, rows, held_out, own) for own in random.spawn(int(self.restarts))
        )
        best = max(attempts, key=lambda attempt: attempt.merit)
        self.validation_scores_ = best.scores or None
        self.best_validation_score_ = max(best.scores, default=None)
        return self._keep(Course(recipe, scaling, best.progress, random, table.size), best.losses)

    def _attempt(
        self, recipe: Recipe, rows: Table, held_out: Table | None, random: np.random.Generator
    ) -> Attempt:
        """Train from fresh weights until the loss, or the validation score, stops improving."""
        fewest = _FEWEST_TRIALS if self.method == "weight_search" else _FEWEST_STEPS
        steps, rates = max(-(-rows.size // recipe.batch_size), fewest), self._rates(rows.size)
        progress = kept = learner.begin(recipe, rates, random)
        losses: list[float] = []
        scores: list[float] = []
        best, milestone, idle = -np.inf, -np.inf, 0
        while len(losses) < self.max_iter and idle < self.n_iter_no_change:
            progress, loss = learner.advance(recipe, rates, progress, rows, steps, random)
            losses.append(loss)
            if held_out is not None:
                outputs = learner.forward(
                    *learner.layers(recipe, progress), recipe.activation, held_out.x
                )
                scores.append(self._score(outputs, held_out))
            merit = scores[-1] if scores else -loss
            if merit >= best or held_out is None:
                best, kept = merit, progress
            # Gains add up from the last milestone, so slow and steady progress counts.
            milestone, idle = (merit, 0) if merit > milestone + self.tol else (milestone, idle + 1)
        return Attempt(best, kept, losses, scores)

    def _partial_fit(self, table: Table) -> Self:
        if self.early_stopping:
            raise ValueError("partial_fit holds no rows out; set early_stopping=False")
        if self.__sklearn_is_fitted__():
            course, losses = self._continued(table), self.loss_curve_
            assigned = self._has_assigned_weights()
        else:
            course, losses, assigned = self._begun(table), [], False
        if course.first_rows is not None:
            seen = course.first_rows.join(table)
            too_few = seen.size < _ROWS_FOR_SCALING
            course = course._replace(scaling=scaling_of(seen), first_rows=seen if too_few else None)
        else:
            latest = table.take(np.arange(table.size)[-drift.WINDOW :])
            recent = latest if course.recent is None else course.recent.join(latest)
            course = course._replace(recent=recent)
            if recent.size >= drift.WINDOW:
                course = course._replace(
                    scaling=drift.rescaled(course.scaling, recent), recent=None
                )
        recipe, count = course.recipe, course.rows + table.size
        if assigned:
            params = learner.adopted(recipe, course.scaling, self.coefs_, self.intercepts_)
            course = course._replace(
                progress=learner.begin(recipe, self._rates(count), course.random, params)
            )
        progress, loss = learner.advance(
            recipe,
            self._rates(count),
            course.progress,
            standardised(table, course.scaling, recipe.sizes[0]),
            -(-table.size // recipe.batch_size),
            course.random,
        )
        self.validation_scores_ = self.best_validation_score_ = None
        losses.append(loss)
        return self._keep(course._replace(progress=progress, rows=count), losses)

    def _has_assigned_weights(self) -> bool:
        """Whether the user has changed ``coefs_`` or ``intercepts_`` since training set them."""
        weights, biases = learner.layers(
            self._course.recipe, self._course.progress, self._course.scaling
        )
        ours, theirs = [*weights, *biases], [*self.coefs_, *self.intercepts_]
        if list(map(np.shape, theirs)) != list(map(np.shape, ours)):
            raise ValueError(
                f"coefs_ and intercepts_ must have the shapes {list(map(np.shape, ours))}"
            )
        return not all(np.allclose(a, b, 1e-12, 0) for a, b in zip(ours, theirs, strict=True))

    def _begun(self, table: Table) -> Course:
        recipe, random = self._recipe(table), self._generator()
        progress = learner.begin(recipe, self._rates(table.size), random)
        return Course(recipe, scaling_of(table), progress, random, 0, table.take(np.arange(0)))

    def _continued(self, table: Table) -> Course:
        old, recipe = self._course.recipe, self._recipe(table)
        if (recipe.sizes, recipe.method, recipe.multilabel) != (
            old.sizes,
            old.method,
            old.multilabel,
        ):
            raise ValueError(
                "hidden_layer_sizes, method or the number of columns of y has changed since "
                "training began; change it back, or start again with fit"
            )
        return self._course._replace(recipe=recipe)

    def _keep(self, course: Course, losses: list[float]) -> Self:
        self._course: Course = course._replace(progress=jax.tree.map(np.array, course.progress))
        self.coefs_, self.intercepts_ = learner.layers(
            course.recipe, self._course.progress, course.scaling
        )
        self.method_ = course.recipe.method
        self.loss_curve_: list[float] = losses
        self.loss_, self.n_iter_ = losses[-1], len(losses)
        return self

    def _generator(self) -> np.random.Generator:
        seed = check_random_state(self.random_state).randint(2**32, dtype=np.uint32)
        return np.random.default_rng(seed)

    def _recipe(self, table: Table) -> Recipe:
        hidden = self.hidden_layer_sizes
        hidden = hidden if np.iterable(hidden) else [hidden]
        sizes = (
            learner.padded_width(table.x.shape[1]),
            *(whole_number(size, "each of hidden_layer_sizes") for size in hidden),
            self._outputs(table),
        )
        method = (
            learner.chosen_method(sizes, self.activation) if self.method == "auto" else self.method
        )
        return Recipe(
            sizes, self.activation, self.loss, method, self._batch_size(table.size), table.has_flags
        )

    def _batch_size(self, rows: int) -> int:
        """One of a few sizes, unless the user chose it, because each is compiled apart."""
        enough = max(_BATCH, 2 ** (rows - 1).bit_length())
        if self.batch_size != "auto":
            return min(whole_number(self.batch_size, "batch_size, unless 'auto',"), enough)
        if self.method == "weight_search":
            return min(_TRIAL_BATCH, enough)
        return _BATCH if rows < _MANY_ROWS else _LARGE_BATCH

    def _rates(self, rows: int) -> Rates:
        """The decay follows the risk of overfitting: up with the features, down with the rows."""
        features = min(self.n_features_in_, _MANY_FEATURES)
        decay = self.alpha * _DECAY * features / max(rows, _ROWS_FOR_SCALING)
        return Rates(np.float32(self.learning_rate_init), np.float32(decay))

    def _forward(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        x = validate_data(self, plain(X), dtype=np.float64, reset=False)
        return learner.forward(self.coefs_, self.intercepts_, self._course.recipe.activation, x)
