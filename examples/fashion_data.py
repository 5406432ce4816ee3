"""Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017), from Debian's package or from a folder."""

import gzip
import os
from pathlib import Path

import numpy as np

DEBIAN = "/usr/share/datasets/fashion-mnist"
FILES = [
    f"{part}-{kind}-ubyte.gz"
    for part in ("train", "t10k")
    for kind in ("images-idx3", "labels-idx1")
]


def load(folder=None):
    """``x, y, x_test, y_test``, with the pixels centred and divided by one overall deviation."""
    folder = Path(folder or os.environ.get("FASHION_MNIST", DEBIAN))
    if missing := [name for name in FILES if not (folder / name).is_file()]:
        raise SystemExit(
            f"Fashion-MNIST is not in {folder}, which lacks {', '.join(missing)}.\n"
            "Run `apt-get install dataset-fashion-mnist`, or set FASHION_MNIST to a folder that "
            "holds those files."
        )
    x, y, x_test, y_test = (
        np.frombuffer(gzip.decompress((folder / name).read_bytes()), np.uint8, offset=header)
        for name, header in zip(FILES, (16, 8, 16, 8), strict=True)
    )
    x, x_test = (images.reshape(-1, 784).astype(np.float32) for images in (x, x_test))
    mean, deviation = x.mean(0), np.sqrt(x.var(0).mean())
    x, x_test = ((images - mean) / deviation for images in (x, x_test))
    return x, y.astype(np.int32), x_test, y_test.astype(np.int32)
