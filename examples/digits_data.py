"""scikit-learn's 8 x 8 handwritten digits."""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split


def load():
    """``x, y, x_test, y_test``, scaled like Fashion-MNIST, with a stratified quarter held out."""
    x, y = load_digits(return_X_y=True)
    x, x_test, y, y_test = train_test_split(x, y.astype(np.int32), stratify=y, random_state=0)
    mean, deviation = x.mean(0), np.sqrt(x.var(0).mean())
    x, x_test = (((images - mean) / deviation).astype(np.float32) for images in (x, x_test))
    return x, y, x_test, y_test
