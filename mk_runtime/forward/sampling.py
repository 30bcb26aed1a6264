"""The public name of the PyTorch sampler, whose code is in `mk_runtime.sampling`."""

from mk_runtime.sampling.params import Sampled, Sampling
from mk_runtime.sampling.sampler import ROWS_AT_ONCE, most_likely, sample

__all__ = ["ROWS_AT_ONCE", "Sampled", "Sampling", "most_likely", "sample"]
