"""Writes a schedule and a model's weights as the tables that the kernel reads."""

import ctypes
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from mk_runtime.cache.pools import KvPools
from mk_runtime.errors import StartupError
from mk_runtime.megakernel import layout
from mk_runtime.megakernel.drafting import Drafting
from mk_runtime.megakernel.geometry import LINE_BYTES, Geometry, RowFormat
from mk_runtime.megakernel.journals import Journals
from mk_runtime.megakernel.tasks import PRODUCTS, Op, Schedule, Task
from mk_runtime.models.drafts.weights import Biased
from mk_runtime.models.weights import DeltaNetWeights, LayerWeights, Matrix, Weights

_MOST_LINES = 2**31 - 1


def pointer(tensor: Tensor | None) -> int | None:
    if tensor is not None and not tensor.is_contiguous():
        raise ValueError("The megakernel reads contiguous tensors only.")
    return None if tensor is None else tensor.data_ptr()


def task_table(schedule: Schedule) -> Tensor:
    """`[SM, task, word]`. Every list ends with END."""
    lists = schedule.by_sm()
    end = layout.task_words(Task(Op.END))
    table = np.tile(np.array(end, dtype=np.int32), (len(lists), max(map(len, lists)) + 1, 1))
    for row, tasks in zip(table, lists, strict=True):
        row[: len(tasks) + 1] = [*map(layout.task_words, tasks), end]
    return torch.from_numpy(table)


class WeightTables:
    """The kernel finds a matrix by its distance, in lines, from the lowest one."""

    def __init__(self, geometry: Geometry, weights: Weights, drafting: Drafting | None) -> None:
        self._geometry, self._weights = geometry, weights
        self.head = drafting.head if drafting else Matrix(weights.head)
        self.projection = drafting.projection if drafting else self.head
        """Only a draft model's is read."""
        in_layers = (matrix for layer in weights.layers for matrix in layer.matrices)
        steps = (Matrix(each.delta_net.step_and_beta) for each in weights.layers if each.delta_net)
        matrices = self.head, self.projection, *in_layers, *steps
        self.base = min(each.values.data_ptr() for each in matrices)

    def matrix(self, matrix: Matrix | None) -> ctypes.Structure:
        if matrix is None:
            return layout.Matrix()
        tensor = matrix.values
        line, misalignment = divmod((pointer(tensor) or 0) - self.base, LINE_BYTES)
        if misalignment or line + tensor.nbytes // LINE_BYTES > _MOST_LINES:
            raise StartupError(
                "The megakernel needs weights that are aligned to 128 bytes and lie within "
                "256 GiB of each other."
            )
        rows = RowFormat(tensor.shape[-1], tensor.itemsize)
        tensor_map = self._geometry.row_formats.index(rows)
        return layout.Matrix(pointer(matrix.scales), line, rows.depth, rows.chunk, tensor_map)

    def biases(self) -> Tensor:
        """`[layer, product]`: the address of each bias of a draft model, or 0."""

        def addresses(layer: LayerWeights) -> list[int]:
            outer = {Op.HEAD: self.head, Op.JOIN: self.projection}
            matrices = (outer.get(op) or getattr(layer, op.name.lower()) for op in PRODUCTS)
            return [each.bias.data_ptr() if isinstance(each, Biased) else 0 for each in matrices]

        return torch.tensor([*map(addresses, self._weights.layers)], dtype=torch.int64)

    def delta_nets(self, journals: Journals) -> Tensor:
        """One entry a layer, which is zeros if it is not recurrent."""
        memory = zip(journals.pool.tensor, journals.tensor, strict=True)

        def entry(own: DeltaNetWeights | None) -> ctypes.Structure:
            if own is None:
                return layout.DeltaNetLayer()
            tensors = own.convolution, own.head_norm, own.step_bias, own.log_rate, *next(memory)
            return layout.DeltaNetLayer(
                *map(pointer, tensors), self.matrix(Matrix(own.step_and_beta))
            )

        return _table(entry(layer.delta_net) for layer in self._weights.layers)

    def layers(self, pools: KvPools) -> Tensor:
        """One entry a layer, and a last one that holds the head's norm."""
        spec, table = pools.spec, []
        for index, (layer, own) in enumerate(zip(spec.layers, self._weights.layers, strict=True)):
            group, place = (layout.RECURRENT, 0) if own.delta_net else pools.place(index)
            plane_rows = 0 if own.delta_net else pools.tensors[group].shape[2:-1].numel()
            entry = layout.Layer(
                norm=pointer(own.norm),
                qk_norm=pointer(own.qk_norm),
                mlp_norm=pointer(own.mlp_norm),
                router=pointer(own.router),
                shared_gate=pointer(own.shared_gate),
                kv_scales=pointer(own.kv_scales),
                qkv=self.matrix(own.qkv),
                attention_out=self.matrix(own.attention_out),
                gate_up=self.matrix(own.gate_up),
                down=self.matrix(own.down),
                shared_gate_up=self.matrix(own.shared_gate_up),
                shared_down=self.matrix(own.shared_down),
                rotary=layer.mixer.rope is not None,
                window=layer.mixer.window or 0,
                group=group,
                key_row=2 * place * plane_rows,
                value_row=(2 * place + 1) * plane_rows,
            )
            table.append(entry)
        return _table([*table, layout.Layer(norm=pointer(self._weights.final_norm))])


def _table(entries: Iterable[ctypes.Structure]) -> Tensor:
    return torch.frombuffer(bytearray().join(map(bytes, entries)), dtype=torch.uint8)
