"""Estimators for scikit-learn: `AdaptClassifier` and `AdaptRegressor`."""

import importlib.util

if importlib.util.find_spec("sklearn") is None:
    raise ImportError('jaxadapt.sklearn needs scikit-learn: pip install ".[sklearn]"')

from jaxadapt.sklearn.estimators import AdaptClassifier, AdaptRegressor

__all__ = ["AdaptClassifier", "AdaptRegressor"]
