"""The classifier on several labels a row, beside `MLPClassifier`."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.metrics import log_loss
from sklearn.neural_network import MLPClassifier

from jaxadapt.sklearn import AdaptClassifier

pytestmark = pytest.mark.usefixtures("unoptimised")

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(1000, 5))
Y = (X @ RANDOM.normal(size=(5, 3)) > 0.5).astype(int)
TRAIN, TEST = (X[:500], Y[:500]), (X[500:], Y[500:])


def classifier(**settings):
    return AdaptClassifier(16, random_state=0, **settings)


def test_it_answers_as_mlp_classifier_does_and_scores_as_well():
    peer = MLPClassifier(16, learning_rate_init=0.03, tol=1e-3, random_state=0).fit(*TRAIN)
    model = classifier().fit(*TRAIN)
    assert model.score(*TEST) > peer.score(*TEST) - 0.03
    np.testing.assert_array_equal(model.classes_, peer.classes_, strict=True)
    peer.coefs_, peer.intercepts_ = model.coefs_, model.intercepts_
    np.testing.assert_array_equal(model.predict(X), peer.predict(X), strict=True)
    np.testing.assert_allclose(model.predict_proba(X), peer.predict_proba(X))
    np.testing.assert_allclose(model.predict_log_proba(X), peer.predict_log_proba(X), atol=1e-12)
    each = map(log_loss, TRAIN[1].T, model.predict_proba(TRAIN[0]).T, strict=True)
    np.testing.assert_allclose(model.loss_, sum(each), rtol=0.2)
    for y in (pd.DataFrame(Y[:500] > 0), sparse.csr_array(Y[:500]), Y[:500].astype(float).tolist()):
        np.testing.assert_array_equal(classifier().fit(X[:500], y).coefs_[0], model.coefs_[0])


def test_early_stopping_follows_whole_rows_even_under_the_error_count():
    model = classifier(early_stopping=True, validation_fraction=0.3, loss="zero_one").fit(*TRAIN)
    assert model.score(*TEST) > 0.8 and abs(model.best_validation_score_ - model.score(*TEST)) < 0.1


def test_partial_fit_learns_and_keeps_to_one_kind_of_target():
    model = classifier()
    for rows in np.random.default_rng(0).integers(500, size=(300, 32)):
        model.partial_fit(X[rows], Y[rows], classes=[0, 1, 2])
    assert model.score(*TEST) > 0.9
    for y in (Y[:, 0], Y[:, :2]):
        with pytest.raises(ValueError, match="columns of y"):
            model.partial_fit(X, y)


def test_what_is_not_multilabel_is_refused():
    with pytest.raises(ValueError, match="must hold 0 and 1"):
        classifier().fit(X, Y.cumsum(1))
    with pytest.raises(ValueError, match="class_weight"):
        classifier(class_weight="balanced").fit(X, Y)
    with pytest.raises(ValueError, match="classes must number the columns"):
        classifier().partial_fit(X, Y, classes=[0, 1])
