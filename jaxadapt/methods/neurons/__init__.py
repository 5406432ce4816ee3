"""Neuron search: forward-only trials at the pre-activations, then a fit of the weights."""
