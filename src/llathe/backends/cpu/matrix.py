"""A standalone packed matrix that multiplies NumPy arrays, for `llathe.ops`."""

import os
import threading
from functools import lru_cache
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from llathe.backends.cpu import CpuBackend
from llathe.backends.cpu.calls import Launch
from llathe.backends.cpu.kernels import matmul, rows
from llathe.backends.cpu.kernels.activations import SLACK_BYTES
from llathe.backends.cpu.kernels.layouts import Layout
from llathe.backends.cpu.kernels.worker import Column
from llathe.backends.cpu.launchers import Matmul, MatmulBlocking
from llathe.backends.cpu.memory import reserve
from llathe.backends.cpu.pool import ThreadPool
from llathe.backends.cpu.table import columns_of, row_of, table_width
from llathe.backends.cpu.weights import Packing
from llathe.formats.tensor import Bytes, Floats
from llathe.graph.batch import Integers
from llathe.jit import Tier, address_of

_PREPARE, _MULTIPLY = columns_of(rows.prepare), columns_of(matmul.matmul)
_WIDTH = table_width([rows.prepare, matmul.matmul])


class _SharedPool:
    """A thread pool and an activation buffer, shared by matrices with the same settings."""

    def __init__(self, tier: Tier, threads: int) -> None:
        self.pool, self.lock = ThreadPool(tier, threads), threading.Lock()
        self._buffer, self._address = np.empty(0, np.uint8), 0

    def buffer(self, size: int) -> int:
        if size > len(self._buffer):
            self._buffer = reserve(size, "activations")
            self._address = address_of(self._buffer)
        return self._address


_shared_pools: WeakValueDictionary[Any, _SharedPool] = WeakValueDictionary()


class Matrix:
    """A quantized weight matrix [rows, columns], packed for the matmul kernel.

    `data` [rows, row bytes] holds whole blocks of `layout`, which may reach past `columns`.
    """

    def __init__(
        self, backend: CpuBackend, layout: type[Layout], data: Bytes, columns: int, compute: str
    ) -> None:
        self._backend, self._shape = backend, (len(data), columns)
        tier = backend.tier
        packing = Packing.of(tier, layout, *self._shape)
        self._weights = reserve(packing.bytes, "the weights")
        packing.fill(tier, self._weights, 0, data)
        blocking, pairs = MatmulBlocking.of(tier, packing, compute), packing.panels // 2
        prepare, multiply = blocking.preparer(columns), Matmul(blocking, "tokens", pairs)
        first = address_of(self._weights)
        fixed = {"first": first, "second": first + packing.bytes // 2, "pairs": pairs}
        fixed |= {"slices": blocking.slices, "stride": rows.stride_of(len(data))}

        @lru_cache(16)
        def table(count: int) -> Integers:
            launch = multiply.for_rows(count, backend.threads)
            launch = launch._replace(arguments={**launch.arguments, **fixed})
            preparing = Launch(prepare, count, {"rows": count, "parts": 1})
            table = np.array([row_of(each, _WIDTH) for each in (preparing, launch)])
            table[:, Column.ENDS_PHASE] = 1
            return table

        self._table, self._row_bytes = table, blocking.token_bytes
        self._strides = rows.stride_of(columns), rows.stride_of(len(data))
        self._shared = self._find_pool()

    def multiply(self, x: Floats) -> Floats:
        """float32 [count, columns] to [count, rows]."""
        (count, _), (height, columns) = x.shape, self._shape
        if x.shape[1] != columns:
            raise ValueError(f"the matrix has {columns} columns, not {x.shape[1]}")
        if columns < self._strides[0]:
            x = np.pad(x, ((0, 0), (0, self._strides[0] - columns)))
        x = np.ascontiguousarray(x, np.float32)
        out = np.empty((count, self._strides[1]), np.float32)
        if self._shared.pool.inherited:
            self._shared = self._find_pool()
        with self._shared.lock:
            table = self._table(count)
            prepared = self._shared.buffer(count * self._row_bytes + SLACK_BYTES)
            table[0, _PREPARE["x"]], table[0, _PREPARE["out"]] = address_of(x), prepared
            table[1, _MULTIPLY["activations"]], table[1, _MULTIPLY["out"]] = (
                prepared,
                address_of(out),
            )
            self._shared.pool.run(table)
        return np.ascontiguousarray(out[:, :height])

    def _find_pool(self) -> _SharedPool:
        tier, threads = self._backend.tier, self._backend.threads
        key = (tier, threads, os.getpid())
        return _shared_pools.get(key) or _shared_pools.setdefault(key, _SharedPool(tier, threads))
