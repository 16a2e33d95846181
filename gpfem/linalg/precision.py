"""Constants of double precision."""

import numpy as np

EPS = float(np.finfo(float).eps)
TINY = float(np.finfo(float).tiny)  # the smallest normal number, to guard divisions
