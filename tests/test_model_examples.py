import equinox as eqx
import numpy as np
from sklearn.datasets import load_digits

from examples import cartpole, equinox_mlp, flax_cnn, gym_cartpole, ternary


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
