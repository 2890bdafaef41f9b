"""Operators that work along axes: sums, maxima, softmax, norms, choices and products."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import TypeAlias

import torch

from .._native import Expression, InputError, concatenate
from .movement import padded
from .terms import Site, Term, axes_of, on_axis, rule

Dims: TypeAlias = int | Sequence[int] | None


def _along(value: Expression, kind: str, axes: Sequence[int]) -> Expression:
    for axis in axes:
        value = value.along(kind, axis)
    return value


def _mean(value: Expression, axes: Sequence[int], correction: float = 0) -> Expression:
    return _along(value, "sum", axes) / value.real(math.prod(value.shape[axis] for axis in axes) - correction)


@rule("sum mean")
def _sum(site: Site, x: Term, dim: Dims = None, *_: object, **__: object) -> Expression:
    value, axes = site.cast(x), axes_of(x, dim)
    return site.held(_along(value, "sum", axes) if site.name == "sum" else _mean(value, axes)).reshape(site.shape)


@rule("cumsum")
def _cumsum(site: Site, x: Term, dim: int, **_: object) -> Expression:
    return site.held(_along(site.cast(x), "running_sum", axes_of(x, dim)))


@rule("cumprod prod")
def _multiplied(site: Site, x: Term, dim: int | None = None, *_: object, **__: object) -> Expression:
    """A product of n factors rounds n - 1 times in any order, so doubling bounds every order."""
    value, axis = (site.cast(x), dim) if dim is not None and x.fake.ndim else (site.cast(x).reshape([-1]), 0)
    extent, step = value.shape[axis], 1
    while step < extent:
        later = value.slice(axis, step, extent - step) * value.slice(axis, 0, extent - step)
        # On the CPU, torch's prod holds each partial product in the result's dtype.
        later = site.held(later) if site.name == "prod" else later
        value, step = concatenate([value.slice(axis, 0, step), later], axis), 2 * step
    if site.name == "prod":
        value = value.slice(axis, extent - 1, 1) if extent else site.cast(1).expand(site.shape)
    return site.held(value).reshape(site.shape)


@rule("amax amin any all")
def _extreme(site: Site, x: Term, dim: Dims = None, *_: object, **__: object) -> Expression:
    value, axes = site.cast(x), axes_of(x, dim)
    is_largest = site.name in ("amax", "any", "max")
    return (_along(value, "max", axes) if is_largest else -_along(-value, "max", axes)).reshape(site.shape)


@rule("argmax argmin")
def _arg_extreme(site: Site, x: Term, dim: int | None = None, *_: object, **__: object) -> Expression:
    scores = x.value.reshape([-1]) if dim is None else x.value
    return (scores if site.name.endswith("max") else -scores).top(dim or 0, 1, False)[1].reshape(site.shape)


@rule("max min")
def _max(site: Site, x: Term, dim: int | Term | None = None, *_: object, **__: object) -> Expression | list[Expression]:
    if isinstance(dim, Term):
        return site.cast(x).apply(f"{site.name}imum", [site.cast(dim)])
    return _extreme(site, x) if dim is None else [_extreme(site, x, dim), _arg_extreme(site, x, dim)]


@rule("topk")
def _topk(site: Site, x: Term, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> list[Expression]:
    values, indices = (x.value if largest else -x.value).top(dim, k, sorted)
    return [values if largest else -values, indices]


@rule("sort")
def _sort(site: Site, x: Term, dim: int = -1, descending: bool = False, **_: object) -> list[Expression]:
    return _topk(site, x, x.fake.shape[dim], dim, descending)


@rule("_softmax _safe_softmax _log_softmax")
def _softmax(site: Site, x: Term, dim: int, *_: object) -> Expression:
    if site.name != "_log_softmax":
        shares = site.held(x.value.along("softmax", dim))
        # Along any other axis than the last, torch on the CPU also holds the powers in the result's dtype.
        return shares if (dim + 1) % x.fake.ndim == 0 or site.dtype.itemsize > 2 else site.held(shares * 1)
    # On the CPU, torch holds the sum and its logarithm in the result's dtype. A cross entropy kernel adds the shift to
    # that logarithm, which loses up to a ULP of the shift too.
    shift = x.value.shift(dim)
    shifted, lost = x.value - shift, shift.convert("may_round", "f32", 2**-23) - shift
    return site.held(shifted - (site.held(site.held(shifted.apply("exp").along("sum", dim)).apply("log")) + lost))


@rule("logsumexp")
def _logsumexp(site: Site, x: Term, dim: Dims, *_: object) -> Expression:
    """Torch holds each of its steps in the result's dtype."""
    value, axes = site.cast(x), axes_of(x, dim)
    shift = value
    for axis in axes:
        shift = shift.shift(axis)
    total = site.held(_along(site.held(site.held(value - shift).apply("exp")), "sum", axes))
    return site.held(site.held(total.apply("log")) + shift).reshape(site.shape)


@rule("var std var_mean std_mean")
def _variance(
    site: Site, x: Term, dim: Dims = None, *rest: float, correction: float | None = None, **_: object
) -> Expression | list[Expression]:
    axes = axes_of(x, dim)
    mean = _mean(x.value, axes)
    centred = x.value - mean
    spread = _mean(centred * centred, axes, rest[0] if rest else 1 if correction is None else correction)
    spread = site.held(spread.apply("sqrt") if site.name.startswith("std") else spread).reshape(site.shape)
    return [spread, site.held(mean).reshape(site.shape)] if site.name.endswith("mean") else spread


@rule("native_layer_norm")
def _layer_norm(
    site: Site, x: Term, shape: Sequence[int], weight: Term | None, bias: Term | None, eps: float
) -> list[Expression]:
    """On the CPU, torch scales the values and their mean apart, and each product is rounded."""
    axes = axes_of(x, range(-len(shape), 0))
    mean = _mean(x.value, axes)
    factor = (_mean((x.value - mean) * (x.value - mean), axes) + eps).apply("rsqrt")
    result = (x.value.convert("may_round", "f32", 2**-23) - mean.convert("may_round", "f32", 2**-23)) * factor
    result = result if weight is None else result * weight.value
    return [site.held(result if bias is None else result + bias.value), mean, factor]


@rule("native_group_norm")
def _group_norm(
    site: Site, x: Term, weight: Term | None, bias: Term | None, batch: int, _: int, __: int, groups: int, eps: float
) -> list[Expression]:
    """On a GPU, torch holds the mean and the factor in the result's dtype."""
    values = x.value.reshape([batch, groups, -1])
    mean = _mean(values, [2])
    factor = site.held((_mean((values - mean) * (values - mean), [2]) + site.held(mean.real(eps))).apply("rsqrt"))
    result = ((values - site.held(mean)) * factor).reshape(site.shape)
    result = result if weight is None else result * on_axis(weight.value, 1, x.fake.ndim)
    result = result if bias is None else result + on_axis(bias.value, 1, x.fake.ndim)
    return [site.held(result), *(site.held(each).reshape([batch, groups]) for each in (mean, factor))]


def _product(site: Site, left: Expression, right: Expression) -> Expression:
    if site.narrow != "f32" and site.dtype.is_floating_point:
        left, right = (factor.convert("may_round", site.narrow) for factor in (left, right))
    return left.product(right, site.narrow)


@rule("mm bmm mv dot _int_mm")
def _matmul(site: Site, left: Term, right: Term, *_: object) -> Expression:
    rows = left.value if left.fake.ndim > 1 else on_axis(left.value, 1, 2)
    columns = right.value if right.fake.ndim > 1 else on_axis(right.value, 0, 2)
    return site.held(_product(site, rows, columns)).reshape(site.shape)


@rule("addmm baddbmm addmv")
def _add_matmul(site: Site, bias: Term, left: Term, right: Term, beta: float = 1, alpha: float = 1) -> Expression:
    """cuBLASLt may round the product before it adds the bias."""
    product = _matmul(site, left, right)
    product = product if alpha == 1 else site.held(product * site.wide(alpha))
    return (
        site.held(product + (bias.value if beta == 1 else site.held(bias.value * site.wide(beta)))) if beta else product
    )


@rule("convolution")
def _convolution(
    site: Site,
    x: Term,
    weight: Term,
    bias: Term | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    _: object,
    groups: int,
) -> Expression:
    if transposed:
        raise InputError("a transposed convolution is not supported")
    (batch, features, *extents), (_, channels, *taps) = site.shape, weight.fake.shape
    stride, padding, dilation = (list(each) * (len(taps) // len(each)) for each in (stride, padding, dilation))
    source = x.value
    for axis, size in enumerate(padding):
        source = padded(source, 2 + axis, size, size, site.cast(0))
    weights = weight.value.reshape([features, channels, -1])
    if features == groups and channels == 1:
        terms = []
        for number, tap in enumerate(itertools.product(*map(range, taps))):
            window = source
            for axis, extent in enumerate(extents):
                window = window.slice(2 + axis, tap[axis] * dilation[axis], extent, stride[axis])
            terms.append(window * on_axis(weights.slice(2, number, 1), 1, x.fake.ndim))
        result = sum(terms[1:], terms[0])
    else:
        # The taps of each axis in turn go in front of the channels, so the last axis comes first.
        source = source.reshape([batch * groups, channels, *source.shape[2:]])
        for axis, extent in reversed(list(enumerate(extents))):
            firsts = range(0, taps[axis] * dilation[axis], dilation[axis])
            source = concatenate([source.slice(2 + axis, first, extent, stride[axis]) for first in firsts], 1)
        weights = weights.permute([0, 2, 1]).reshape([groups, features // groups, -1])
        result = _product(site, weights, source.reshape([batch, groups, -1, math.prod(extents)])).reshape(site.shape)
    return site.held(result if bias is None else site.held(result) + on_axis(bias.value, 1, x.fake.ndim))


@rule("_assert_async _assert_scalar _assert_tensor_metadata _functional_assert_async")
def _assertion(*_: object, **__: object) -> None:
    """It has no result."""


def attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    """What scaled_dot_product_attention means: f32 scores, and a scale that may be folded into the queries."""
    if dropout_p:
        raise InputError("dropout is random")
    scaled = query.float() * (query.shape[-1] ** -0.5 if scale is None else scale)
    # Query heads that share their keys are multiplied as one matrix.
    ratio = query.shape[-3] // key.shape[-3] if enable_gqa else 1

    def times(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        if ratio == 1:
            return left @ right.float()
        stacked = left.unflatten(-3, (-1, ratio)).flatten(-3, -2) @ right.float()
        return stacked.unflatten(-2, (ratio, -1)).flatten(-4, -3)

    # In bands of rows, most of what a causal mask hides is never computed.
    rows = max(query.shape[-2], 1)
    band = max(-(-rows // 16), 128) if is_causal and attn_mask is None else rows
    parts = []
    for first in range(0, rows, band):
        end = first + band if is_causal and attn_mask is None else None
        scores = times(scaled[..., first : first + band, :], key[..., :end, :].mT)
        if is_causal:
            own, seen = torch.arange(first, first + scores.shape[-2]), torch.arange(scores.shape[-1])
            scores = scores.where(seen <= own[:, None], -math.inf)
        if attn_mask is not None:
            scores = scores.where(attn_mask, -math.inf) if attn_mask.dtype == torch.bool else scores + attn_mask
        parts.append(times(scores.softmax(-1), value[..., :end, :]))
    return torch.cat(parts, -2).to(query.dtype)
