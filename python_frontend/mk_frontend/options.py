"""The flags that the scheduler process reads. Nothing here imports SGLang."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Options:
    """None leaves the choice to the scheduler. Numbers are positive."""

    model_path: str
    """A local folder: a hub name has been downloaded by the time the scheduler starts."""
    json_model_override_args: Mapping[str, Any] = field(default_factory=dict, hash=False)
    load_format: Literal["auto", "dummy"] = "auto"
    device: Literal["cpu", "cuda"] | None = None
    gpu_id: int = 0
    dtype: Literal["bfloat16", "float32"] | None = None
    quantization: Literal["fp8", "compressed-tensors"] | None = None
    decode_backend: Literal["megakernel", "eager"] | None = None
    context_length: int | None = None
    mem_fraction_static: float | None = None
    """The share of the device's memory for weights and KV together, at most 1."""
    max_total_tokens: int | None = None
    swa_full_tokens_ratio: float | None = None
    max_running_requests: int | None = None
    chunked_prefill_size: int | None = None
    """-1 asks for no chunks."""
    disable_radix_cache: bool = False
    speculative_algorithm: Literal["NGRAM", "EAGLE", "NONE"] | None = None
    """None takes EAGLE if the model has an MTP layer, and else NONE."""
    speculative_num_draft_tokens: int | None = None
    """As in SGLang, it counts the token before the draft too."""
    kv_cache_dtype: Literal["fp8_e4m3"] | None = None
    enable_hierarchical_cache: bool = False
    disable_hierarchical_cache: bool = False
    hicache_ratio: float | None = None
    hicache_size: float = 0
    """In GB. 0 leaves the size to `hicache_ratio`."""
    skip_kernel_check: bool = False
    max_mamba_cache_size: int | None = None
    """Slots for the states of recurrent layers, and for their snapshots."""
    speculative_draft_model_path: str | None = None
    """With EAGLE. A local folder, as `model_path` is. None takes the model's MTP layer."""
    speculative_fixed_length: bool = False
    simulate_accept_length: float | None = None
    simulate_expert_pool: int | None = None
