"""The method that trains a network when the user names none. The choice goes by structure."""

from jaxadapt.core import Method
from jaxadapt.methods.hybrid import hybrid
from jaxadapt.methods.neurons.search import neuron_search
from jaxadapt.networks.base import Network


def candidates(net: Network) -> list[Method]:
    """The methods to try, in order: each is taken if its update reaches every trained leaf."""
    return [neuron_search()] if net.suits_neuron_search else [hybrid(), neuron_search()]
