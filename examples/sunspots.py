"""Forecast next year's sunspots with a recurrent network, beside a linear autoregression."""

import jax
import numpy as np

import jaxadapt as ja

SPLIT = 256  # Train on 1700 to 1955, and test on the years after.
ORDER = 9


def load():
    """The years, and their sunspot numbers standardised by the training years."""
    from statsmodels.datasets import sunspots

    years, counts = sunspots.load_pandas().data.to_numpy(np.float32).T
    return years, (counts - counts[:SPLIT].mean()) / counts[:SPLIT].std()


def windows(values, length, ahead=1):
    """Every run of ``length`` values, and the same run ``ahead`` ticks later."""
    runs = np.lib.stride_tricks.sliding_window_view(values, length)[..., None]
    return runs[:-ahead], runs[ahead:]


def nmse(forecasts, values):
    """The mean squared error over the variance."""
    return np.square(forecasts - values).mean(-1) / values.var()


def autoregression(values):
    """The least-squares forecast of each test year from the years just before it."""
    lags = windows(values, ORDER)[0][..., 0]
    fit = ja.fit_weights(lags[: SPLIT - ORDER], values[ORDER:SPLIT, None], "least_squares")
    return np.asarray(lags[SPLIT - ORDER :] @ fit["w"][:, 0] + fit["b"][0])


def main(steps=3000, restarts=8, picture="sunspots.png"):
    from matplotlib import pyplot

    years, values = load()
    net = ja.recurrent(1, 16, 1, warm_up=10)
    x, y = windows(values[:SPLIT], 30)
    run = ja.fit(jax.random.key(0), net, x, y, steps=steps, batch_size=16, restarts=restarts)
    # Each network reads the whole series, and its output in one year forecasts the next.
    outputs = jax.vmap(net.apply, (0, None))(run.params, values[:-1, None])
    forecasts = {
        f"mean of {restarts} networks": np.asarray(outputs)[:, SPLIT - 1 :, 0].mean(0),
        f"linear AR({ORDER})": autoregression(values),
    }
    errors = {name: nmse(forecast, values[SPLIT:]) for name, forecast in forecasts.items()}

    figure, ax = pyplot.subplots(figsize=(7, 3.2), layout="constrained")
    ax.plot(years[SPLIT:], values[SPLIT:], "k.", label="observed")
    for name, forecast in forecasts.items():
        print(f"{name}: test NMSE {errors[name]:.3f}")
        ax.plot(years[SPLIT:], forecast, label=f"{name}, NMSE {errors[name]:.3f}")
    ax.set(xlabel="Year", ylabel="Sunspots, standardised")
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(picture)
    pyplot.close(figure)
    print(f"Saved {picture}")
    return errors


if __name__ == "__main__":
    main()
