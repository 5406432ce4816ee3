"""The scikit-learn estimators against MLPClassifier and MLPRegressor."""

import functools
import warnings

from sklearn import datasets
from sklearn.base import clone, is_classifier
from sklearn.compose import TransformedTargetRegressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import cross_val_score
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks import timing
from jaxadapt.sklearn import AdaptClassifier, AdaptRegressor

TABLES = {
    "wine": (AdaptClassifier, lambda: datasets.load_wine(return_X_y=True)),
    "breast cancer": (AdaptClassifier, lambda: datasets.load_breast_cancer(return_X_y=True)),
    "digits": (AdaptClassifier, lambda: datasets.load_digits(return_X_y=True)),
    "diabetes": (AdaptRegressor, lambda: datasets.load_diabetes(return_X_y=True)),
}
GENERATED = {
    "Hastie 10.2": (AdaptClassifier, datasets.make_hastie_10_2),
    "Gaussian quantiles": (
        AdaptClassifier,
        lambda n_samples, random_state: datasets.make_gaussian_quantiles(
            n_samples=n_samples, n_features=5, n_classes=4, random_state=random_state
        ),
    ),
    "Friedman 3": (AdaptRegressor, functools.partial(datasets.make_friedman3, noise=0.1)),
}
VARIANTS = [
    {"method": "backprop"},
    {"activation": "sign"},
    {"loss": "zero_one"},
    {"method": "weight_search", "hidden_layer_sizes": 16},
]
TEST_ROWS = 5000


def peer_of(model):
    return (MLPClassifier if is_classifier(model) else MLPRegressor)(random_state=0)


def standardised(model):
    pipeline = make_pipeline(StandardScaler(), model)
    if is_classifier(model):
        return pipeline
    return TransformedTargetRegressor(pipeline, transformer=StandardScaler())


def five_fold(model, x, y):
    return f"{cross_val_score(model, x, y, cv=5).mean():.3f}"


def defaults(quick):
    """Scores on raw tables, and the time to fit each whole."""

    def row(name):
        kind, load = TABLES[name]
        x, y = load()
        ours = kind(random_state=0)
        peer = peer_of(ours)
        calls = {"ours": lambda: clone(ours).fit(x, y), "peer": lambda: clone(peer).fit(x, y)}
        mine, theirs = timing.side_by_side(calls, 1 if quick else 5).values()
        scores = (five_fold(model, x, y) for model in (ours, peer, standardised(peer)))
        times = map(timing.duration, (mine.cold, mine.warm, theirs.warm))
        return name, *scores, *times, f"{theirs.warm / mine.warm:.1f}x"

    scores = "table", "5-fold score", "MLP", "MLP, standardised"
    times = "first fit", "warm fit", "MLP's fit", "speed-up"
    timing.table((*scores, *times), map(row, list(TABLES)[: 1 if quick else None]))


def sizes(quick):
    """Scores on fresh rows of generated tables, which had no part in choosing the defaults."""

    def row(name, count):
        kind, make = GENERATED[name]
        x, y = make(n_samples=count + TEST_ROWS, random_state=0)
        models = kind(random_state=0), standardised(peer_of(kind()))
        train = x[:count], y[:count]
        models[0].fit(*train)  # To compile.
        seconds = [timing.clock(functools.partial(model.fit, *train))[0] for model in models]
        scores = (f"{model.score(x[count:], y[count:]):.3f}" for model in models)
        return name, f"{count:,}", *scores, *map(timing.duration, seconds)

    counts = [50] if quick else [50, 1000, 100_000]
    columns = "table", "rows", "score", "MLP, standardised", "warm fit", "MLP's fit"
    timing.table(columns, (row(name, count) for name in GENERATED for count in counts))


def variants(quick):
    """The classifier's 5-fold scores with other settings."""
    names = [name for name, (kind, _) in TABLES.items() if kind is AdaptClassifier]
    names = names[: 1 if quick else None]

    def row(settings):
        words = ", ".join(f"{name}={value!r}" for name, value in settings.items())
        model = AdaptClassifier(random_state=0, **settings)
        return f"`{words}`", *(five_fold(model, *TABLES[name][1]()) for name in names)

    timing.table(("setting", *names), map(row, VARIANTS))


def main(argv=None):
    sections = {section.__name__: section for section in (defaults, sizes, variants)}
    options = timing.options(__doc__, sections, argv)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        for name in options.sections:
            sections[name](options.quick)


if __name__ == "__main__":
    main()
