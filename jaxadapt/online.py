"""`online`: self-adaptation on a stream."""

import jax
import jax.numpy as jnp

from jaxadapt.arguments import whole_number
from jaxadapt.core import Method
from jaxadapt.methods.neurons.search import neuron_search
from jaxadapt.networks.base import Network
from jaxadapt.networks.losses import LossFunction, squared_error
from jaxadapt.runtime.options import check_method
from jaxadapt.search.stream import Online
from jaxadapt.tasks import models
from jaxadapt.tasks.trainable import Trainable


def online(
    net: Network,
    loss: LossFunction = squared_error,
    method: Method = neuron_search(),
    *,
    lookback: int = 8,
    trainable: Trainable = None,
) -> Online:
    """A learner that adapts to each sample as it comes, at a constant rate.

    ``init`` and ``update`` are pure, so they work in a Python loop and in ``jax.lax.scan``. The
    data are taken as given: scale them to about unit size.

    Args:
        net: From `mlp`, `recurrent` or `network`.
        loss: ``loss(output, target) -> scalar`` for one pattern.
        method: Any method of `fit`; by default forward-only `neuron_search`.
        lookback: On an endless sequence, how many earlier ticks share the credit for a loss.
        trainable: Which leaves to train, as in `fit`. The others keep their values, bit for bit.

    >>> learner = ja.online(ja.mlp([3, 16, 1]))
    >>> state = learner.init(jax.random.key(0))
    >>> state, info = learner.update(state, [[0.1, 0.2, 0.3]], [1.0])
    >>> info.output.shape
    (1, 1)
    """
    models.check_network(net, loss)
    method = jax.tree.map(lambda setting: jnp.reshape(setting, ()), check_method(method))
    return Online(net, loss, method, whole_number(lookback, "lookback", 0), trainable)
