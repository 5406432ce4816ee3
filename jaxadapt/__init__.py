"""Train neural networks without gradients, in functional JAX.

>>> run = ja.minimize(jax.random.key(0), lambda w: abs(w - 3), 0.0, steps=200)
>>> round(float(run.best), 3)
3.0
"""

from jaxadapt import classic, smoothing
from jaxadapt.ask_tell import ask_tell
from jaxadapt.core import BlackBox, Info, Method, Trial, restart_keys, scan
from jaxadapt.derivatives import gradients, stationarity
from jaxadapt.fit import fit
from jaxadapt.methods.backprop import backprop
from jaxadapt.methods.forecast import Forecaster, exponential_forecast
from jaxadapt.methods.hybrid import hybrid
from jaxadapt.methods.neurons.search import neuron_search
from jaxadapt.methods.weights.search import weight_search
from jaxadapt.minimize import minimize
from jaxadapt.networks.activations import (
    activation,
    heaviside,
    identity,
    logistic,
    relu,
    sign,
    tanh,
)
from jaxadapt.networks.custom import network
from jaxadapt.networks.delta_rule import fit_weights
from jaxadapt.networks.host import on_host
from jaxadapt.networks.layered import mlp
from jaxadapt.networks.losses import binary_cross_entropy, cross_entropy, squared_error, zero_one
from jaxadapt.networks.recurrent import recurrent
from jaxadapt.networks.rounding import quantise
from jaxadapt.online import online
from jaxadapt.search.result import Result
from jaxadapt.search.status import Status
from jaxadapt.searched import searched
from jaxadapt.storage import load, save
from jaxadapt.studies.grid import grid
from jaxadapt.studies.outcome import Study
from jaxadapt.studies.study import study
from jaxadapt.studies.suite import Suite
from jaxadapt.tasks.objective import objective
from jaxadapt.tasks.supervised import supervised

__all__ = [
    "BlackBox",
    "Forecaster",
    "Info",
    "Method",
    "Result",
    "Status",
    "Study",
    "Suite",
    "Trial",
    "activation",
    "ask_tell",
    "backprop",
    "binary_cross_entropy",
    "classic",
    "cross_entropy",
    "exponential_forecast",
    "fit",
    "fit_weights",
    "gradients",
    "grid",
    "heaviside",
    "hybrid",
    "identity",
    "load",
    "logistic",
    "minimize",
    "mlp",
    "network",
    "neuron_search",
    "objective",
    "on_host",
    "online",
    "quantise",
    "recurrent",
    "relu",
    "restart_keys",
    "save",
    "scan",
    "searched",
    "sign",
    "smoothing",
    "squared_error",
    "stationarity",
    "study",
    "supervised",
    "tanh",
    "weight_search",
    "zero_one",
]
