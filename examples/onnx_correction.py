"""Learn a correction for drifted sensors, in front of a frozen int8 model in onnxruntime."""

import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
from sklearn.linear_model import LogisticRegression

import jaxadapt as ja
from examples import plain_loop
from examples.digits_data import load

GRAPH = """
<ir_version: 8, opset_import: ["" : 17]>
classifier (float[rows, 64] x) => (float[rows, 10] logits) {
    inputs = QuantizeLinear(x, input_scale, zero)
    sums = MatMulInteger(inputs, codes)
    floats = Cast<to = 1>(sums)
    scaled = Mul(floats, output_scale)
    logits = Add(scaled, bias)
}
"""


def deploy(x, y):
    """A classifier with int8 inputs and weights, as a function of rows."""
    trained = LogisticRegression(max_iter=1000).fit(x, y)
    codes, scale = ja.quantise(trained.coef_.T, 255, codes=True)
    input_scale = abs(x).max() / 127
    constants = {
        "codes": codes,
        "zero": np.int8(0),
        "input_scale": input_scale,
        "output_scale": input_scale * scale,
        "bias": trained.intercept_.astype(np.float32),
    }
    model = onnx.parser.parse_model(GRAPH)
    for name, value in constants.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return lambda rows: session.run(None, {"x": rows})[0]


def main(steps=300):
    x, y, x_test, y_test = load()
    frozen = ja.searched(ja.on_host(deploy(x, y), shape=(10,)), ndim=1, trials=16)

    random = np.random.default_rng(0)
    gain, offset = random.uniform(0.3, 1.7, 64), 1.5 * random.normal(size=64)
    x, x_test = ((rows * gain + offset).astype(np.float32) for rows in (x, x_test))

    def apply(correction, x):
        return frozen(x * correction["gain"] + correction["offset"])

    nothing = {"gain": jnp.ones((1, 64)), "offset": jnp.zeros((1, 64))}
    learnt = plain_loop.train(apply, nothing, x, y, steps, 5e-2, batch_size=32)
    before, after = (plain_loop.accuracy(apply, c, x_test, y_test) for c in (nothing, learnt))
    print(f"Test accuracy on drifted sensors: {before:.1%} as deployed, {after:.1%} corrected")
    return before, after


if __name__ == "__main__":
    main()
