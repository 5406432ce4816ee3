"""A request that has been checked and traced, and is ready to run."""

from typing import NamedTuple

import numpy as np

from jaxadapt.core import Method
from jaxadapt.runtime.options import Options
from jaxadapt.runtime.signatures import Signature
from jaxadapt.search.restart import Job
from jaxadapt.trees import Partition, is_traced


class Plan(NamedTuple):
    """See `driver.plan`."""

    job: Job
    method: Method
    signature: Signature
    seeds: np.ndarray
    """Which of the keys below the user's key each restart takes."""
    horizon: int
    times: np.ndarray
    """The steps at which records are taken."""
    options: Options
    partition: Partition

    @property
    def is_traced(self) -> bool:
        """Whether the caller is inside a transformation, where there is no host to loop on."""
        return self.signature.identity is None or is_traced((self.job, self.method))
