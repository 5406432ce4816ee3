"""The classifier and the regressor."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from scipy.sparse import issparse
from scipy.special import expit, log_expit, log_softmax, softmax
from sklearn.base import ClassifierMixin, MultiOutputMixin, RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils import Tags, check_array, column_or_1d
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets, unique_labels
from sklearn.utils.validation import validate_data

from jaxadapt.sklearn.base import Estimator
from jaxadapt.sklearn.table import Table
from jaxadapt.trees import plain


def _weights(sample_weight: Any, x: np.ndarray) -> np.ndarray:
    if sample_weight is None:
        return np.ones(len(x))
    weights = np.full(len(x), sample_weight) if np.isscalar(sample_weight) else sample_weight
    weights = check_array(
        plain(weights), ensure_2d=False, dtype=np.float64, input_name="sample_weight"
    )
    if weights.shape != (len(x),):
        raise ValueError(f"sample_weight has shape {weights.shape}, but X has {len(x)} rows")
    if weights.min() < 0:
        raise ValueError(f"sample_weight is negative in row {weights.argmin()}")
    return weights


def _table(x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> Table:
    """A row of no weight is dropped, so that it shapes neither the scaling nor the split."""
    if not weights.any():
        raise ValueError("sample_weight and class_weight leave every row with a weight of zero")
    table = Table(x, y, weights / weights.max())
    return table if weights.all() else table.take(weights > 0)


class AdaptClassifier(ClassifierMixin, Estimator):
    """A layered network that classifies, even through steps.

    It takes raw features and standardises them itself. If ``y`` has a column of 0 and 1 for each of
    several labels, each has a logistic output of its own.

    Args:
        hidden_layer_sizes: The number of neurons in each hidden layer.
        activation: ``"relu"``, ``"tanh"``, ``"logistic"``, ``"identity"``, or one of the steps
            ``"sign"`` and ``"heaviside"``.
        method: ``"neuron_search"``, ``"hybrid"``, ``"weight_search"`` (random search) or
            ``"backprop"``. ``"auto"`` chooses as `fit` does: neuron search for one hidden layer and
            up to 32 outputs, and otherwise hybrid.
        loss: ``"log_loss"``, or ``"zero_one"``, the error rate itself.
        alpha: The strength of weight decay, on a scale that allows for the table's shape. Raise it
            against overfitting. Weight search ignores it if the activation or the loss is a step.
        batch_size: The rows in a step. ``"auto"`` is 32, or 128 from 4,096 rows on. In weight
            search it is the whole table, up to 1,024 rows.
        learning_rate_init: Adam's rate. Weight search adapts its own step size instead.
        max_iter: The most iterations. One is a pass over the rows, or several over a small table:
            at least 32 steps, or 256 trials of weight search.
        tol: Training stops when ``n_iter_no_change`` iterations together gain no more than this.
        n_iter_no_change: See ``tol``.
        early_stopping: Whether to follow the score on held-out rows instead of the training loss,
            and keep the weights that scored best.
        validation_fraction: The share of rows that ``early_stopping`` holds out.
        restarts: How many networks `fit` trains, of which it keeps the best.
        class_weight: A dict from labels to weights, or ``"balanced"``.
        random_state: A seed or a ``RandomState``.

    Attributes:
        classes_: The labels, sorted; for multilabel targets, the columns' numbers.
        coefs_: Each layer's weights, of shape (inputs, neurons), for raw features.
        intercepts_: Each layer's biases.
        method_: The method that trained it.
        loss_curve_: The mean training loss in each iteration, or in each call of `partial_fit`.
        loss_: The last of those.
        n_iter_: The number of those.
        validation_scores_: With ``early_stopping``, the held-out score after each iteration.
        best_validation_score_: The highest of those.

    >>> x, y = [[0, 0], [0, 1], [1, 0], [1, 1]] * 50, ["same", "other", "other", "same"] * 50
    >>> AdaptClassifier(random_state=0).fit(x, y).predict([[1, 0], [1, 1]]).tolist()
    ['other', 'same']
    """

    _losses = ("log_loss", "zero_one")

    def __init__(
        self,
        hidden_layer_sizes: int | Sequence[int] = (64,),
        activation: str = "relu",
        *,
        method: str = "auto",
        loss: str = "log_loss",
        alpha: float = 1.0,
        batch_size: int | str = "auto",
        learning_rate_init: float = 0.01,
        max_iter: int = 200,
        tol: float = 5e-3,
        n_iter_no_change: int = 5,
        early_stopping: bool = False,
        validation_fraction: float = 0.1,
        restarts: int = 1,
        class_weight: Mapping | str | None = None,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.hidden_layer_sizes = hidden_layer_sizes
        self.activation = activation
        self.method = method
        self.loss = loss
        self.alpha = alpha
        self.batch_size = batch_size
        self.learning_rate_init = learning_rate_init
        self.max_iter = max_iter
        self.tol = tol
        self.n_iter_no_change = n_iter_no_change
        self.early_stopping = early_stopping
        self.validation_fraction = validation_fraction
        self.restarts = restarts
        self.class_weight = class_weight
        self.random_state = random_state

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train from fresh weights on the rows of ``X`` and their labels, of any one type."""
        self._forget()
        return self._fit(self._read(X, y, sample_weight, None))

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Make one pass over these rows. The first call needs all the ``classes`` there will be."""
        if self.class_weight == "balanced":
            raise ValueError(
                "partial_fit cannot balance classes that it has not yet counted; give class_weight "
                "as a dict, for example from sklearn.utils.class_weight.compute_class_weight"
            )
        if not self.__sklearn_is_fitted__():
            if classes is None:
                raise ValueError("classes must be passed on the first call to partial_fit")
        elif classes is not None and not np.array_equal(unique_labels(classes), self.classes_):
            raise ValueError(f"classes={classes} is not the same as before: {self.classes_}")
        return self._partial_fit(self._read(X, y, sample_weight, classes))

    def _read(self, X: Any, y: Any, sample_weight: Any, classes: Any) -> Table:
        self._check_settings()
        fresh = not self.__sklearn_is_fitted__()
        x, y = validate_data(
            self, plain(X), plain(y), dtype=np.float64, multi_output=True, reset=fresh
        )
        y, weights = y.toarray() if issparse(y) else y, _weights(sample_weight, x)
        if y.ndim == 2 and y.shape[1] > 1:
            return _table(x, self._flags(y, classes, fresh), weights)
        labels = self._labels(column_or_1d(y, warn=True), classes, fresh)
        return _table(x, labels, weights * self._class_weights(labels, weights)[labels])

    def _flags(self, y: np.ndarray, classes: Any, fresh: bool) -> np.ndarray:
        if not np.isin(y, (0, 1)).all():
            raise ValueError(
                "y has several columns, so each is a label and must hold 0 and 1; for several "
                "outputs of many classes, use sklearn.multioutput.MultiOutputClassifier"
            )
        if self.class_weight is not None:
            raise ValueError("class_weight needs one label a row; use sample_weight instead")
        columns = np.arange(y.shape[1])
        if classes is not None and not np.array_equal(unique_labels(classes), columns):
            raise ValueError(f"classes must number the columns of y, as {columns}; got {classes}")
        if fresh:
            self.classes_ = columns
        return y.astype(bool)

    def _labels(self, y: np.ndarray, classes: Any, fresh: bool) -> np.ndarray:
        check_classification_targets(y)
        present, places = np.unique(y, return_inverse=True)
        if fresh:
            self.classes_ = present if classes is None else unique_labels(classes)
        if len(self.classes_) < 2:
            raise ValueError(f"y has only one class, {self.classes_}; a classifier needs two")
        numbers = {label: number for number, label in enumerate(self.classes_.tolist())}
        if unknown := [label for label in present.tolist() if label not in numbers]:
            raise ValueError(
                f"y has the labels {unknown}, which are not in classes {list(numbers)}"
            )
        return np.array([numbers[label] for label in present.tolist()])[places]

    def _class_weights(self, labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
        if self.class_weight == "balanced":
            totals = np.bincount(labels, weights)
            return 1 / np.where(totals > 0, totals, 1)
        if self.class_weight is None:
            return np.ones(len(self.classes_))
        if not isinstance(self.class_weight, Mapping) or not all(
            0 <= weight < np.inf for weight in self.class_weight.values()
        ):
            raise ValueError(
                "class_weight must be 'balanced', or a dict from labels to finite weights that are "
                f"not negative; got {self.class_weight!r}"
            )
        return compute_class_weight(dict(self.class_weight), classes=self.classes_, y=self.classes_)

    def _outputs(self, table: Table) -> int:
        return table.y.shape[1] if table.has_flags else len(self.classes_)

    def _score(self, outputs: np.ndarray, table: Table) -> float:
        right = (
            outputs.argmax(1) == table.y if table.has_labels else ((outputs > 0) == table.y).all(1)
        )
        return float(np.average(right, weights=table.weights))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def predict(self, X: Any) -> np.ndarray:
        """The likeliest label of each row; for multilabel targets, 0 or 1 for each label."""
        logits = self._forward(X)
        if self._course.recipe.multilabel:
            return (logits > 0).astype(int)
        return self.classes_[logits.argmax(1)]

    def predict_proba(self, X: Any) -> np.ndarray:
        """The probability of each of ``classes_``, for each row."""
        logits = self._forward(X)
        return expit(logits) if self._course.recipe.multilabel else softmax(logits, 1)

    def predict_log_proba(self, X: Any) -> np.ndarray:
        """The logarithm of `predict_proba`, which stays finite where that underflows."""
        logits = self._forward(X)
        return log_expit(logits) if self._course.recipe.multilabel else log_softmax(logits, 1)


class AdaptRegressor(MultiOutputMixin, RegressorMixin, Estimator):
    """A layered network that predicts one value or several, even through steps.

    The settings and attributes are those of `AdaptClassifier`, with no classes. ``loss`` is
    ``"squared_error"`` (halved) or ``"absolute_error"``. Each column of ``y`` is standardised too,
    and ``tol`` and ``loss_curve_`` are in those units.

    >>> x = np.linspace(0, 1000, 200)[:, None]
    >>> AdaptRegressor(random_state=0).fit(x, x[:, 0] ** 2).score(x, x[:, 0] ** 2) > 0.99
    True
    """

    _losses = ("squared_error", "absolute_error")

    def __init__(
        self,
        hidden_layer_sizes: int | Sequence[int] = (64,),
        activation: str = "relu",
        *,
        method: str = "auto",
        loss: str = "squared_error",
        alpha: float = 1.5,
        batch_size: int | str = "auto",
        learning_rate_init: float = 0.01,
        max_iter: int = 200,
        tol: float = 5e-4,
        n_iter_no_change: int = 5,
        early_stopping: bool = False,
        validation_fraction: float = 0.1,
        restarts: int = 1,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.hidden_layer_sizes = hidden_layer_sizes
        self.activation = activation
        self.method = method
        self.loss = loss
        self.alpha = alpha
        self.batch_size = batch_size
        self.learning_rate_init = learning_rate_init
        self.max_iter = max_iter
        self.tol = tol
        self.n_iter_no_change = n_iter_no_change
        self.early_stopping = early_stopping
        self.validation_fraction = validation_fraction
        self.restarts = restarts
        self.random_state = random_state

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train from fresh weights. ``y`` has a value, or a row of them, for each row of ``X``."""
        self._forget()
        return self._fit(self._read(X, y, sample_weight))

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Make one pass over these rows."""
        return self._partial_fit(self._read(X, y, sample_weight))

    def _read(self, X: Any, y: Any, sample_weight: Any) -> Table:
        self._check_settings()
        fresh = not self.__sklearn_is_fitted__()
        x, y = validate_data(
            self,
            plain(X),
            plain(y),
            dtype=np.float64,
            multi_output=True,
            y_numeric=True,
            reset=fresh,
        )
        return _table(x, np.asarray(y, float).reshape(len(x), -1), _weights(sample_weight, x))

    def _outputs(self, table: Table) -> int:
        return table.y.shape[1]

    def _score(self, outputs: np.ndarray, table: Table) -> float:
        return r2_score(table.y, outputs, sample_weight=table.weights)

    def predict(self, X: Any) -> np.ndarray:
        """A value for each row, or a row of values if ``y`` had several columns."""
        outputs = self._forward(X)
        return outputs[:, 0] if outputs.shape[1] == 1 else outputs
