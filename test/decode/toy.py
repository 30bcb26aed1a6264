"""Stands in for the megakernel, so that the real sampler and thread run on chosen logits."""

import ctypes
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import torch

from mk_runtime.decode.device import CudaDevice
from mk_runtime.decode.threaded import ThreadedDecoder
from mk_runtime.jit import build_library

COLUMNS, TABLE_PAGES, POOL_PAGES = 32, 64, 50
# Each vocabulary size is a compile. North's fills every thread; the others leave ragged ends.
NORTH, RAGGED, TINY = 262_144, 50_260, 23


class Toy(ctypes.Structure):
    _fields_ = (
        ("forward", ctypes.c_void_p * 3),
        ("tensors", ctypes.c_void_p * 5),
        ("numbers", ctypes.c_int * 5),
    )


@cache
def library():
    return ctypes.CDLL(str(build_library(Path(__file__).with_name("toy_forward.cu"), {}).path))


class ToyForward:
    def __init__(self, table, trap_position=-1, max_columns=COLUMNS, max_positions=1):
        self.max_columns, self.max_positions = max_columns, max_positions
        self.table = table.float().cuda()
        self.tokens = torch.zeros(COLUMNS, dtype=torch.int32).cuda()
        self.positions = torch.zeros(COLUMNS, dtype=torch.int32).cuda()
        self.page_tables = torch.zeros(2, COLUMNS, TABLE_PAGES, dtype=torch.int32).cuda()
        self.logits = torch.zeros(COLUMNS, table.shape[1]).cuda()
        pool = torch.empty(1, 2, POOL_PAGES)
        self.pools = SimpleNamespace(tensors=[pool, pool])
        tensors = (self.tokens, self.positions, self.page_tables, self.table, self.logits)
        self._toy = Toy(
            tensors=tuple(tensor.data_ptr() for tensor in tensors),
            numbers=(COLUMNS, TABLE_PAGES, *table.shape, trap_position),
        )
        library().bind_toy(ctypes.byref(self._toy))
        self.forward_address = ctypes.addressof(self._toy)


def random_logits(rows, vocabulary):
    """From nearly flat to peaked."""
    noise = torch.randn(rows, vocabulary, generator=torch.Generator().manual_seed(vocabulary))
    return noise * torch.linspace(0.05, 5, rows)[:, None]


def table_row(table, token, position, full_page=1, sliding_page=1):
    return table[(token + position + full_page + 3 * sliding_page) % len(table)]


def toy_decoder(forward):
    return ThreadedDecoder(CudaDevice(forward))
