"""Tells whether a large tensor changed, in one pass over it where it lies, and with no copy of it kept."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

# A hash runs at a tenth of the memory's speed, and only on the host. So the 8-byte words are first laid out in lines,
# and the lines added up in groups of FOLD. A change goes unseen only if it cancels out between words of one group that
# lie a whole number of lines apart. A line's length is a prime, so that no pattern of rows or heads has its period.
FOLD = 64
LINES = (61, 509, 4093)
# What is borrowed at a time, where the layout forces a copy.
PIECE_BYTES = 2**25


def as_integers(tensor: Tensor) -> Tensor:
    """The same bits, in a type that every operation takes."""
    import torch

    return tensor.detach().view({1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()])


def _in_memory_order(tensor: Tensor, first: int = 0) -> Tensor:
    return tensor.permute(*range(first), *sorted(range(first, tensor.ndim), key=tensor.stride, reverse=True))


def _words(rows: Tensor) -> Tensor:
    import torch

    rows = rows.reshape(len(rows), -1)
    count = 8 // rows.element_size()
    if rows.stride(1) != 1 or rows.shape[1] % count or rows.stride(0) % count or rows.storage_offset() % count:
        padded = rows.new_zeros(len(rows), -(-rows.shape[1] // count) * count)
        padded[:, : rows.shape[1]] = rows
        rows = padded
    return rows.view(torch.int64)


def _folded(words: Tensor, line: int) -> Tensor:
    import torch

    groups, rest = divmod(words.shape[1], FOLD * line)
    whole, lines, tail = words.split_with_sizes([groups * FOLD * line, rest - rest % line, rest % line], 1)
    sums = [whole.view(len(words), groups, FOLD, line).sum(2).flatten(1)] if groups else []
    if rest >= line:
        sums.append(lines.view(len(words), -1, line).sum(1))
    return torch.cat([*sums, tail], 1)


def _checksum(rows: Tensor, line: int, left_out: Sequence[int] = ()) -> str:
    digest = hashlib.sha256()
    piece = max(1, PIECE_BYTES * len(rows) // max(1, rows.nbytes))
    for first in range(0, len(rows) if rows.numel() else 0, piece):
        sums = _folded(_words(rows[first : first + piece]), line).cpu().numpy()
        sums[[row - first for row in left_out if first <= row < first + piece]] = 0
        digest.update(sums.data)
    return digest.hexdigest()[:32]


def of_tensor(tensor: Tensor) -> str:
    return _checksum(_in_memory_order(as_integers(tensor)).reshape(1, -1), LINES[-1])


def of_other_slots(pool: Tensor, kept: Sequence[int]) -> str:
    """What lies between the slots is left out too: it may be another pool's."""
    words = pool.nbytes // 8 // max(1, len(pool))
    line = max(line for line in LINES if line == LINES[0] or FOLD * line <= words)
    return _checksum(_in_memory_order(as_integers(pool), 1), line, kept)
