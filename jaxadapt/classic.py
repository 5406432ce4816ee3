"""The two algorithms of 1999, as published. No step size adapts, and the data are taken as given.

The paper's stopping rules are options of `fit` and `minimize`: ``target`` is H <= mu, and
``patience`` is no move for so many steps.
"""

from collections.abc import Callable

from jax import Array
from jax.typing import ArrayLike

from jaxadapt.arguments import choice, number, whole_number
from jaxadapt.methods.forecast import Forecaster, exponential_forecast, forecaster
from jaxadapt.methods.neurons.classic import ThreeStages
from jaxadapt.methods.settings import Scheduled, setting
from jaxadapt.methods.weights.classic import ReturnOnFailure
from jaxadapt.networks.delta_rule import RULES, Rule
from jaxadapt.noise import LAWS, Law
from jaxadapt.trees import Tree

__all__ = ["neuron_search", "weight_search"]


def _law(noise: str | Law) -> Law:
    return noise if callable(noise) else LAWS[choice(noise, "noise", LAWS)]


def _predicate(feasible: Callable | None) -> Callable | None:
    if feasible is not None and not callable(feasible):
        raise TypeError(f"feasible must be a function that returns True or False; got {feasible!r}")
    return feasible


def weight_search(
    step_size: Scheduled = 0.03,
    *,
    noise: str | Law = "uniform",
    forecast: bool | Forecaster = False,
    feasible: Callable[[Tree], Array] | None = None,
) -> ReturnOnFailure:
    """Method 1: try ``weights + gamma xi``, and keep it only if the loss strictly falls.

    Args:
        step_size: gamma: a constant, or a function of the step number.
        noise: The law of xi: ``"uniform"`` on [-1, 1], ``"normal"``, ``"signs"``, or any
            ``law(key, shape, dtype)`` such as ``jax.random.cauchy``.
        forecast: ``True`` for `exponential_forecast`, or a `Forecaster` of your own.
        feasible: The set Q, as a predicate of the parameters.

    >>> method = ja.classic.weight_search(lambda step: 0.1 / (1 + step / 1000), forecast=True)
    """
    return ReturnOnFailure(
        setting(step_size, "step_size"),
        forecaster(forecast),
        law=_law(noise),
        feasible=_predicate(feasible),
    )


def neuron_search(
    step_size: Scheduled = 0.1,
    learning_rate: Scheduled | None = None,
    *,
    trials: int = 10,
    tolerance: ArrayLike | None = None,
    noise: str | Law = "uniform",
    forecast: bool | Forecaster = False,
    feasible: Callable[[list[Array]], Array] | None = None,
    weight_fit: Rule = "delta",
    ridge: float = 0.1,
) -> ThreeStages:
    """Method 2: for each pattern, search its pre-activations, then apply the delta rule.

    Args:
        step_size: gamma: a constant, or a function of the step number.
        learning_rate: psi, likewise. By default one over the layer's fan-in, or 1 for the other
            two kinds of ``weight_fit``.
        trials: Give up on a pattern after this many failures.
        tolerance: Skip a pattern whose loss is at most this, mu. By default it is 0.3 of the
            running mean loss, which suits a loss in any units.
        noise: As in `weight_search`.
        forecast: ``True`` for `exponential_forecast`, or a `Forecaster` of your own. It sees the
            sum of the accepted offsets, and trials follow its prediction and the mirror image of
            that in turn. ``True`` has a pull of 0.08 here, since more would feed on itself.
        feasible: The set Q, as a predicate of the list of the layers' pre-activations.
        weight_fit: A rule of `fit_weights`. Least squares fits a whole batch at once.
        ridge: The damping of least squares; 0 gives the exact fit.

    >>> method = ja.classic.neuron_search(tolerance=0.02, weight_fit="normalised")
    """
    return ThreeStages(
        setting(step_size, "step_size"),
        None if learning_rate is None else setting(learning_rate, "learning_rate", zero=True),
        None if tolerance is None else number(tolerance, "tolerance", zero=True),
        forecaster(exponential_forecast(pull=0.08) if forecast is True else forecast),
        whole_number(trials, "trials"),
        _law(noise),
        choice(weight_fit, "weight_fit", RULES),
        float(number(ridge, "ridge", zero=True)),
        _predicate(feasible),
    )
