import equinox as eqx
import jax
import numpy as np
import pytest
from sklearn.datasets import load_digits

from examples import (
    analog_layer,
    cartpole,
    equinox_mlp,
    flax_cnn,
    gym_cartpole,
    quantised_cnn,
    spiking,
    ternary,
)


def test_flax_cnn():
    x, y = load_digits(return_X_y=True)
    x = ((x - x.mean(0)) / 4).astype(np.float32)
    assert flax_cnn.main(300, (x[::2], y[::2], x[1::2], y[1::2])) > 0.85


def test_equinox_mlp():
    model, accuracy = equinox_mlp.main(200)
    assert isinstance(model, eqx.nn.MLP) and accuracy > 0.9


def test_ternary():
    layers, accuracy = ternary.main(200)
    assert [len(np.unique(layer["w"])) for layer in layers] == [3, 3]
    assert accuracy > 0.9


def test_cartpole():
    assert cartpole.main(300, 4).best_loss < 0.05


def test_cartpole_in_the_kernel_agrees_with_vmap():
    fused, plain = (cartpole.main(2, 4, engine) for engine in ("fused-interpret", "vmap"))
    np.testing.assert_allclose(fused.loss, plain.loss, atol=0.01)


def test_gym_cartpole():
    mean, _ = gym_cartpole.main(episodes=10)
    assert mean >= 475


@pytest.fixture
def standard_promotion():
    """optax's schedules mix integers with floats."""
    with jax.numpy_dtype_promotion("standard"):
        yield


def test_spiking():
    assert spiking.main(300) > 0.8


def test_quantised_cnn(standard_promotion):
    exported, accuracy = quantised_cnn.main(100)
    assert accuracy > 0.93
    assert all(layer["kernel"][0].dtype == np.int8 for layer in exported.values())


def test_analog_layer(standard_promotion):
    assert analog_layer.main(150) > 0.9


def test_onnx_correction(standard_promotion):
    pytest.importorskip("onnxruntime")
    from examples import onnx_correction

    before, after = onnx_correction.main()
    assert before < 0.8 and after > 0.93
