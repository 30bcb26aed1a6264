"""The sampler's Gumbel noise, which depends on the seed, the position and the token alone."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mk_runtime.sampling.upload import upload
from mk_runtime.sizes import ceil_div

_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
_WORD = 0xFFFFFFFF
_ROUNDS = 10


def gumbel_noise(
    seeds: Sequence[int], positions: Sequence[int], vocab_size: int, device: torch.device
) -> Tensor:
    """Float32 `[row, token]`. Token v takes word v % 4 of the counter (v // 4, position, 0, 0)."""
    position = upload(positions, device)[:, None]
    group = torch.arange(ceil_div(vocab_size, 4), device=device)
    zero = torch.zeros_like(position)
    words = philox((group, position, zero, zero), seeds).flatten(1)[:, :vocab_size]
    uniform = (words >> 9).float().add_(0.5).mul_(2.0**-23)
    return uniform.log_().neg_().log_().neg_()


def philox(counter: tuple[Tensor, Tensor, Tensor, Tensor], seeds: Sequence[int]) -> Tensor:
    """Philox4x32-10, as int64 `[seed, counter, word]`. A key is a seed, low word first.

    Products wrap around in int64, which leaves their 64 bits as they would be unsigned.
    """
    keys = upload([_round_keys(seed) for seed in seeds], counter[0].device)
    a, b, c, d = counter
    for low_key, high_key in keys.permute(1, 2, 0)[..., None]:
        left, right = a * _MULTIPLIERS[0], c * _MULTIPLIERS[1]
        a, c = ((right >> 32) ^ b ^ low_key) & _WORD, ((left >> 32) ^ d ^ high_key) & _WORD
        b, d = right, left
    return torch.stack(torch.broadcast_tensors(a, b, c, d), -1).bitwise_and_(_WORD)


def _round_keys(seed: int) -> list[tuple[int, int]]:
    return [
        ((seed + step * _KEY_STEPS[0]) & _WORD, ((seed >> 32) + step * _KEY_STEPS[1]) & _WORD)
        for step in range(_ROUNDS)
    ]
