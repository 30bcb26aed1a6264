"""transformers' logprobs of given tokens, for vocabularies too large to keep whole rows of."""

from support.reference_process import without_sglang
from support.transformers_jobs import score


def score_tokens(folder, sequences, device):
    """By dtype, float32 and bfloat16: for each sequence, the logprob of all but its first token."""
    dtypes = ["float32", "bfloat16"]
    return {dtype: without_sglang(score, folder, sequences, device, dtype) for dtype in dtypes}
