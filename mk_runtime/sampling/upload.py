"""Small values for the device, sent without waiting for the forward pass that is queued there."""

from typing import Any

import torch
from torch import Tensor


def upload(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    return torch.tensor(values, dtype=dtype).to(device, non_blocking=True)
