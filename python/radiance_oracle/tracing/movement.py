"""Operators that make tensors, or move their elements."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch

from .._native import Expression, InputError, concatenate
from .pointwise import reinterpreted
from .terms import Site, Term, axes_of, format_of, on_axis, rule


@rule("zeros ones empty zeros_like ones_like empty_like new_zeros new_ones new_empty")
@rule("empty_strided new_empty_strided empty_permuted")
def _blank(site: Site, *_: object, **__: object) -> Expression:
    if "empty" in site.name:
        return site.graph.constant(math.nan, not site.dtype.is_floating_point).expand(site.shape)
    return site.cast(int("ones" in site.name)).expand(site.shape)


@rule("full full_like new_full scalar_tensor fill copy")
def _filled(site: Site, *arguments: Any, **__: object) -> Expression:
    value = arguments[1] if site.name == "copy" else arguments[-1]
    return site.cast(value).expand(site.shape)


@rule("arange iota")
def _arange(site: Site, *bounds: float, start: float = 0, step: float = 1, **_: object) -> Expression:
    start, step = bounds[0] if len(bounds) > 1 else start, bounds[2] if len(bounds) > 2 else step
    value = site.graph.positions(site.shape[0])
    if (start, step) != (0, 1):
        is_whole = start % 1 == step % 1 == 0
        value = value * site.graph.constant(step, is_whole) + site.graph.constant(start, is_whole)
    return site.held(value)


@rule("view _unsafe_view reshape _reshape_alias squeeze squeeze_ unsqueeze view_of collapse_view split_dim")
@rule("clone alias detach lift_fresh lift_fresh_copy contiguous")
def _reshape(site: Site, x: Term, *arguments: object, **_: object) -> Expression:
    if arguments and isinstance(arguments[0], torch.dtype):
        return reinterpreted(site, x)
    return x.value.reshape(site.shape)


@rule("expand")
def _expand(site: Site, x: Term, *_: object, **__: object) -> Expression:
    return x.value.expand(site.shape)


@rule("broadcast_in_dim")
def _broadcast(site: Site, x: Term, shape: Sequence[int], axes: Sequence[int]) -> Expression:
    extents = dict(zip(axes, x.fake.shape, strict=True))
    return x.value.reshape([extents.get(axis, 1) for axis in range(len(shape))]).expand(site.shape)


@rule("permute transpose t")
def _permute(site: Site, x: Term, first: int | Sequence[int] = 0, second: int = -1) -> Expression:
    if not isinstance(first, int):
        return x.value.permute(list(first))
    order = list(range(x.fake.ndim))
    if order:
        order[first], order[second] = order[second], order[first]
    return x.value.permute(order)


def _range(extent: int, start: int | None, end: int | None, step: int) -> range:
    return range(*slice(start, end, step).indices(extent))


@rule("slice")
def _slice(
    site: Site, x: Term, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Expression:
    taken = _range(x.fake.shape[dim], start, end, step)
    return x.value.slice(dim, taken.start, len(taken), step)


@rule("select")
def _select(site: Site, x: Term, dim: int, index: int) -> Expression:
    return x.value.slice(dim, index % x.fake.shape[dim], 1).reshape(site.shape)


@rule("split split_with_sizes unsafe_split unbind")
def _split(site: Site, x: Term, sizes: int | Sequence[int] = 0, dim: int = 0) -> list[Expression]:
    if site.name == "unbind":
        axis = sizes if isinstance(sizes, int) and sizes else dim
        return [_select(site, x, axis, index) for index in range(x.fake.shape[axis])]
    extent = x.fake.shape[dim]
    if isinstance(sizes, int):
        sizes = [min(sizes, extent - first) for first in range(0, max(extent, 1), max(sizes, 1))]
    return [x.value.slice(dim, end - size, size) for size, end in zip(sizes, itertools.accumulate(sizes), strict=True)]


@rule("cat")
def _cat(site: Site, parts: Sequence[Term], dim: int = 0) -> Expression:
    return concatenate([site.cast(part) for part in parts if part.fake.ndim == site.fake.ndim], dim)


@rule("flip rev")
def _flip(site: Site, x: Term, dims: Sequence[int]) -> Expression:
    value = x.value
    for axis in axes_of(x, dims) if dims else ():
        value = value.slice(axis, site.shape[axis] - 1, site.shape[axis], -1)
    return value


@rule("roll")
def _roll(site: Site, x: Term, shifts: Sequence[int], dims: Sequence[int] = ()) -> Expression:
    value = x.value if dims else x.value.reshape([-1])
    for shift, axis in zip(shifts, dims or [0], strict=True):
        extent = value.shape[axis]
        kept = -shift % max(extent, 1)
        value = concatenate([value.slice(axis, kept, extent - kept), value.slice(axis, 0, kept)], axis)
    return value.reshape(site.shape)


def repeated(value: Expression, axis: int, count: int, *, interleaves: bool) -> Expression:
    before, extent, after = value.shape[:axis], value.shape[axis], value.shape[axis + 1 :]
    lone, many = ([extent, 1], [extent, count]) if interleaves else ([1, extent], [count, extent])
    return value.reshape(before + lone + after).expand(before + many + after).reshape([*before, extent * count, *after])


@rule("repeat")
def _repeat(site: Site, x: Term, counts: Sequence[int]) -> Expression:
    value = x.value.reshape([1] * (len(counts) - x.fake.ndim) + list(x.fake.shape))
    for axis, count in enumerate(counts):
        value = repeated(value, axis, count, interleaves=False) if count != 1 else value
    return value


def padded(value: Expression, axis: int, before: int, after: int, fill: Expression) -> Expression:
    shape = value.shape
    kept = value.slice(axis, max(-before, 0), shape[axis] + min(before, 0) + min(after, 0))
    left, right = (fill.expand([*shape[:axis], max(size, 0), *shape[axis + 1 :]]) for size in (before, after))
    return concatenate([left, kept, right], axis) if before > 0 or after > 0 else kept


@rule("constant_pad_nd")
def _pad(site: Site, x: Term, pad: Sequence[int], value: float = 0) -> Expression:
    result = x.value
    for place in range(len(pad) // 2):
        result = padded(result, x.fake.ndim - 1 - place, pad[2 * place], pad[2 * place + 1], site.cast(value))
    return result


@rule("slice_scatter")
def _slice_scatter(
    site: Site, x: Term, source: Term, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Expression:
    axis, extent = dim % x.fake.ndim, x.fake.shape[dim]
    taken = _range(extent, start, end, step)
    if not taken:
        return x.value
    reach = taken[-1] + 1 - taken.start
    middle = site.cast(source).reshape([*site.shape[:axis], len(taken), *site.shape[axis + 1 :]])
    if step > 1:
        places = on_axis(site.graph.positions(reach), axis, x.fake.ndim)
        is_between = places - places / site.integer(step) * site.integer(step)
        spread = repeated(middle, axis, step, interleaves=True).slice(axis, 0, reach)
        middle = is_between.apply("select", [x.value.slice(axis, taken.start, reach), spread])
    return concatenate(
        [x.value.slice(axis, 0, taken.start), middle, x.value.slice(axis, taken[-1] + 1, extent - taken[-1] - 1)], axis
    )


@rule("select_scatter")
def _select_scatter(site: Site, x: Term, source: Term, dim: int, index: int) -> Expression:
    return _slice_scatter(site, x, source, dim, index % x.fake.shape[dim], index % x.fake.shape[dim] + 1)


def _indexed(value: Expression, indices: Sequence[Expression | None]) -> Expression:
    """As NumPy's advanced indexing, but with the indices' axes first."""
    axes = [axis for axis, index in enumerate(indices) if index is not None]
    used = [index for index in indices if index is not None]
    value = value.permute(axes + [axis for axis in range(len(value.shape)) if axis not in axes])
    picked, rest = list(torch.broadcast_shapes(*(index.shape for index in used))), value.shape[len(axes) :]
    rank = max(len(picked), len(axes))
    source = value.reshape(value.shape[: len(axes)] + [1] * (rank - len(axes)) + rest)
    trailing = [1] * (rank - len(picked) + len(rest))
    aligned = [index.reshape([1] * (len(picked) - len(index.shape)) + index.shape + trailing) for index in used]
    return source.gather(list(range(len(axes))), aligned).reshape(picked + rest)


def _in_place(indices: Sequence[Expression | None], rank: int) -> list[int]:
    """The order that puts the indices' axes of such a result where neighbouring indices stood."""
    axes = [axis for axis, index in enumerate(indices) if index is not None]
    first = axes[0] if axes[-1] - axes[0] < len(axes) else 0
    picked = max(len(index.shape) for index in indices if index is not None)
    return [*range(picked, picked + first), *range(picked), *range(picked + first, rank)]


def _index(value: Expression, indices: Sequence[Expression | None]) -> Expression:
    result = _indexed(value, indices)
    return result.permute(_in_place(indices, len(result.shape)))


@rule("index _unsafe_index")
def _index_rule(site: Site, x: Term, indices: Sequence[Term | None]) -> Expression:
    return _index(x.value, [None if index is None else index.value for index in indices])


@rule("index_select")
def _index_select(site: Site, x: Term, dim: int, index: Term) -> Expression:
    return _index(x.value, [None] * (dim % x.fake.ndim) + [index.value]).reshape(site.shape)


@rule("embedding")
def _embedding(site: Site, weight: Term, index: Term, *_: object) -> Expression:
    return _index(weight.value, [index.value])


def _within(value: Expression, shape: Sequence[int], but: int | None = None) -> Expression:
    for axis, extent in enumerate(shape):
        value = value if axis == but else value.slice(axis, 0, extent)
    return value


@rule("gather")
def _gather(site: Site, x: Term, dim: int, index: Term, **_: object) -> Expression:
    return _within(x.value, site.shape, dim % x.fake.ndim).gather([dim], [index.value])


@rule("as_strided")
def _as_strided(
    site: Site, x: Term, size: Sequence[int], stride: Sequence[int], offset: int | None = None
) -> Expression:
    if not x.fake.is_contiguous():
        raise InputError("as_strided of a tensor that is not contiguous is not supported")
    places = site.integer(0 if offset is None else offset - int(x.fake.storage_offset())).reshape([1] * len(size))
    for axis, (extent, step) in enumerate(zip(size, stride, strict=True)):
        places = places + on_axis(site.graph.positions(extent), axis, len(size)) * site.integer(step)
    return _index(x.value.reshape([-1]), [places])


@rule("unfold")
def _unfold(site: Site, x: Term, dim: int, size: int, step: int) -> Expression:
    windows = [x.value.slice(dim, first, site.shape[dim % x.fake.ndim], step) for first in range(size)]
    return concatenate([window.reshape([*window.shape, 1]) for window in windows], -1)


@rule("diagonal")
def _diagonal(site: Site, x: Term, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Expression:
    axes, places = [dim1 % x.fake.ndim, dim2 % x.fake.ndim], site.graph.positions(site.shape[-1])
    value = x.value.permute([axis for axis in range(x.fake.ndim) if axis not in axes] + axes)
    return _index(
        value, [None] * (x.fake.ndim - 2) + [places + site.integer(max(sign * offset, 0)) for sign in (-1, 1)]
    )


def _scattered(
    site: Site, base: Expression, axis: int, index: Expression, values: Expression, adds: bool
) -> Expression:
    result = base.scatter(axis, index, values, adds, format_of(site.dtype) if site.dtype.itemsize == 2 else "f32")
    return site.held(result) if adds else result


@rule("scatter scatter_add")
def _scatter(site: Site, x: Term, dim: int, index: Term, source: Term | float, reduce: str | None = None) -> Expression:
    axis, shape = dim % x.fake.ndim, list(index.fake.shape)
    if reduce not in (None, "add") or _within(x.value, shape, axis).shape != site.shape:
        raise InputError("only a scatter that replaces or adds, with an index as large as its other axes, is supported")
    values = _within(site.cast(source), shape) if isinstance(source, Term) else site.cast(source).expand(shape)
    return _scattered(site, x.value, axis, index.value, values, site.name == "scatter_add" or reduce == "add")


@rule("scatter_reduce")
def _scatter_reduce(
    site: Site, x: Term, dim: int, index: Term, source: Term, reduce: str, include_self: bool = True
) -> Expression:
    if reduce != "sum" or not include_self:
        raise InputError("only a sum that includes the tensor itself is supported")
    return _scatter(site, x, dim, index, source, "add")


@rule("index_put _unsafe_index_put _index_put_impl")
def _index_put(
    site: Site, x: Term, given: Sequence[Term | None], source: Term, accumulate: bool = False, *_: object
) -> Expression:
    axes = [axis for axis, index in enumerate(given) if index is not None]
    terms = [index for index in given if index is not None]
    rest = [axis for axis in range(x.fake.ndim) if axis not in axes]
    values = site.cast(source)
    if any(index.fake.dtype == torch.bool for index in terms):
        trailing = x.fake.ndim - axes[0] - terms[0].fake.ndim
        if len(terms) > 1 or accumulate or math.prod(values.shape[: max(len(values.shape) - trailing, 0)]) > 1:
            raise InputError("where values go under a mask depends on the mask's values; use torch.where")
        return terms[0].value.reshape(terms[0].value.shape + [1] * trailing).apply("select", [values, x.value])
    flat = site.integer(0)
    for axis, index in zip(axes, terms, strict=True):
        # Looking each index up checks its range, and counts a negative one from the end.
        flat = flat * site.integer(site.shape[axis]) + _index(site.graph.positions(site.shape[axis]), [index.value])
    tail = [site.shape[axis] for axis in rest]
    written = flat.shape + tail
    order = _in_place([None if index is None else index.value for index in given], len(written))
    values = values.reshape(values.shape[max(len(values.shape) - len(written), 0) :]).expand(
        [written[axis] for axis in order]
    )
    values = values.permute([order.index(axis) for axis in range(len(order))]).reshape([math.prod(flat.shape), *tail])
    base = x.value.permute(axes + rest)
    result = _scattered(site, base.reshape([-1, *tail]), 0, on_axis(flat, 0, len(tail) + 1), values, accumulate)
    return result.reshape(base.shape).permute([(axes + rest).index(axis) for axis in range(x.fake.ndim)])
