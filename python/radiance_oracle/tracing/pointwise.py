"""Operators that work element by element."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import torch

from .._native import Expression, InputError
from .terms import Site, Term, format_of, rule

Operand: TypeAlias = Term | float


def _ceil(x: Expression) -> Expression:
    return -(-x).apply("floor")


def _truncated(x: Expression) -> Expression:
    return (x < x.real(0)).apply("select", [_ceil(x), x.apply("floor")])


def _gelu(x: Expression, approximate: str) -> Expression:
    if approximate == "tanh":
        return x * 0.5 * (((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)).tanh() + 1)
    return x * 0.5 * ((x * math.sqrt(0.5)).apply("erf") + 1)


_FUNCTIONS: dict[str, Callable[[Expression], Expression]] = {
    "tanh": Expression.tanh,
    "silu": lambda x: x * x.apply("sigmoid"),
    "reciprocal": lambda x: x.real(1) / x,
    "exp2": lambda x: (x * math.log(2)).apply("exp"),
    "expm1": lambda x: x.apply("exp") + -1,
    "log2": lambda x: x.apply("log") * (1 / math.log(2)),
    "log10": lambda x: x.apply("log") * (1 / math.log(10)),
    "log1p": lambda x: (x + 1).apply("log"),
    "erfc": lambda x: -x.apply("erf") + 1,
    "tan": lambda x: x.apply("sin") / x.apply("cos"),
    "sinh": lambda x: (x.apply("exp") - (-x).apply("exp")) * 0.5,
    "cosh": lambda x: (x.apply("exp") + (-x).apply("exp")) * 0.5,
}


@rule("exp log sqrt sin cos erf sigmoid " + " ".join(_FUNCTIONS))
def _function(site: Site, x: Term) -> Expression:
    value = site.cast(x)
    return site.held(_FUNCTIONS[site.name](value) if site.name in _FUNCTIONS else value.apply(site.name))


@rule("rsqrt")
def _rsqrt(site: Site, x: Term) -> Expression:
    # On the CPU, torch holds the root of a 16-bit value in 16 bits.
    return site.held(
        site.cast(x).apply("rsqrt")
        if site.dtype.itemsize > 2
        else x.value.real(1) / site.held(site.cast(x).apply("sqrt"))
    )


@rule("gelu")
def _gelu_rule(site: Site, x: Term, approximate: str = "none") -> Expression:
    return site.held(_gelu(x.value, approximate))


@rule("softplus")
def _softplus(site: Site, x: Term, beta: float = 1, threshold: float = 20) -> Expression:
    scaled = x.value if beta == 1 else x.value * beta
    smooth = scaled.apply("softplus") if beta == 1 else scaled.apply("softplus") / scaled.real(beta)
    return site.held(
        smooth if threshold >= 20 else (scaled.real(threshold) < scaled).apply("select", [x.value, smooth])
    )


@rule("neg abs floor ceil trunc round sign sgn relu")
def _exact(site: Site, x: Term, decimals: int = 0) -> Expression:
    value, zero = x.value, site.cast(0)
    if decimals:
        return site.held((value * 10**decimals).apply("nearest") / value.real(10**decimals))
    if site.name in ("sign", "sgn"):
        return site.held((zero < value) - (value < zero))
    if site.name in ("neg", "abs", "relu"):
        result = (
            -value
            if site.name == "neg"
            else value.apply("abs")
            if site.name == "abs"
            else value.apply("maximum", [zero])
        )
        return result if site.dtype.is_floating_point else site.held(result)
    if site.name in ("ceil", "trunc"):
        return _ceil(value) if site.name == "ceil" else _truncated(value)
    return value.apply("nearest" if site.name == "round" else "floor")


@rule("signbit copysign")
def _signed(site: Site, x: Term, sign: Operand | None = None) -> Expression:
    """Only its bits tell -0 from 0."""
    given = x if sign is None else sign
    if not isinstance(given, Term):
        is_negative = site.integer(math.copysign(1, given) < 0)
    else:
        zero = given.value.real(0)
        is_negative = given.value < zero
        if given.fake.is_floating_point():
            bits = given.value.reinterpret("f32", "i32")
            is_negative = given.value.apply("equal", [zero]).apply("select", [bits < site.integer(0), is_negative])
    size = site.cast(x).apply("abs")
    return is_negative if sign is None else is_negative.apply("select", [-size, size])


@rule("add sub rsub")
def _add(site: Site, left: Operand, right: Operand, alpha: float = 1) -> Expression:
    if site.name == "rsub":
        left, right = right, left
    term = site.cast(right) if alpha == 1 else site.held(site.cast(right) * site.cast(alpha))
    return site.held(site.cast(left) + term if site.name == "add" else site.cast(left) - term)


@rule("mul")
def _multiply(site: Site, left: Operand, right: Operand) -> Expression:
    return site.held(site.wide(left) * site.wide(right))


def _quotient(left: Expression, right: Expression, mode: str) -> Expression:
    """A quotient of integers is already rounded down."""
    if not left.is_integer:
        return (left / right).apply("floor") if mode == "floor" else _truncated(left / right)
    is_negative = left * right < left.real(0)
    return left / right if mode == "floor" else is_negative.apply("select", [-(-left / right), left / right])


@rule("div true_divide floor_divide")
def _divide(site: Site, left: Operand, right: Operand, rounding_mode: str | None = None) -> Expression:
    mode = "floor" if site.name == "floor_divide" else rounding_mode
    top, bottom = site.wide(left), site.wide(right)
    return site.held(_quotient(top, bottom, mode) if mode else top / bottom)


@rule("remainder fmod")
def _remainder(site: Site, left: Operand, right: Operand) -> Expression:
    top, bottom = site.cast(left), site.cast(right)
    return site.held(top - _quotient(top, bottom, "trunc" if site.name == "fmod" else "floor") * bottom)


def _whole_power(site: Site, base: Expression, exponent: int) -> Expression:
    if exponent <= 1:
        return base if exponent else site.cast(1).expand(base.shape)
    half = _whole_power(site, base, exponent // 2)
    return site.held(site.held(half * half) * base if exponent % 2 else half * half)


def _power_of_two(site: Site, exponent: Expression) -> Expression:
    """Exactly, from the exponent's six bits."""
    result = site.integer(1)
    for bit in range(6):
        is_set = exponent.apply("bit_and", [site.integer(1 << bit)])
        result = is_set.apply("select", [result * site.integer(1 << (1 << bit)), result])
    return result


@rule("pow")
def _power(site: Site, base: Operand, exponent: Operand) -> Expression:
    if isinstance(base, Term) and not isinstance(exponent, Term) and (2 * exponent) % 1 == 0 and abs(exponent) <= 64:
        value, whole = site.cast(base), int(abs(exponent))
        result = _whole_power(site, value, whole)
        if exponent % 1:
            result = site.held(result * value.apply("sqrt") if whole else value.apply("sqrt"))
        return site.held(result.real(1) / result) if exponent < 0 else result
    if not site.dtype.is_floating_point:
        if base != 2:
            raise InputError("an integer power needs the base 2, or a number for its exponent")
        return site.held(_power_of_two(site, site.cast(exponent)))
    return site.held((site.cast(base).apply("log") * site.cast(exponent)).apply("exp"))


@rule("maximum minimum")
def _extreme(site: Site, left: Operand, right: Operand) -> Expression:
    return site.cast(left).apply(site.name, [site.cast(right)])


@rule("clamp clip clamp_min clamp_max hardtanh")
def _clamp(site: Site, x: Term, min: Operand | None = None, max: Operand | None = None) -> Expression:
    if site.name == "clamp_max":
        min, max = None, min
    elif site.name == "hardtanh":
        min, max = -1 if min is None else min, 1 if max is None else max
    value = site.cast(x) if min is None else site.cast(x).apply("maximum", [site.cast(min)])
    return value if max is None else value.apply("minimum", [site.cast(max)])


@rule("where")
def _where(site: Site, condition: Term, yes: Operand, no: Operand) -> Expression:
    return condition.value.apply("select", [site.cast(yes), site.cast(no)])


@rule("masked_fill")
def _masked_fill(site: Site, x: Term, mask: Term, value: Operand) -> Expression:
    return _where(site, mask, value, x)


@rule("lt le gt ge eq ne isnan")
def _compare(site: Site, left: Operand, right: Any = None) -> Expression:
    sides: list[Any] = [x.fake if isinstance(x, Term) else x for x in (left, left if right is None else right)]
    dtype = torch.result_type(*sides)
    if not dtype.is_floating_point and dtype != torch.bool:
        dtype = torch.int64
    a = site.cast(left, dtype)
    if right is None or (right is left and site.name in ("eq", "ne")):
        return site.integer(1) - a.apply("is_nan") if site.name == "eq" else a.apply("is_nan")
    b = site.cast(right, dtype)
    if site.name in ("eq", "ne"):
        return a.apply("equal", [b]) if site.name == "eq" else site.integer(1) - a.apply("equal", [b])
    low, high = (a, b) if site.name[0] == "l" else (b, a)
    return low.apply("less" if site.name[1] == "t" else "less_equal", [high])


@rule("logical_not bitwise_not")
def _not(site: Site, x: Term) -> Expression:
    return site.integer(1) - site.cast(x) if site.dtype == torch.bool else site.held(site.integer(-1) - x.value)


@rule("logical_and logical_or logical_xor bitwise_and bitwise_or bitwise_xor __and__ __or__ __xor__")
def _bitwise(site: Site, left: Operand, right: Operand) -> Expression:
    a, b, word = site.cast(left), site.cast(right), site.name.strip("_").rpartition("_")[2]
    both = a.apply("minimum" if site.dtype == torch.bool else "bit_and", [b])
    if word == "and":
        return both
    either = a.apply("maximum", [b]) if site.dtype == torch.bool else a + b - both
    return either if word == "or" else either - both


@rule("bitwise_left_shift bitwise_right_shift __lshift__ __rshift__")
def _shift(site: Site, x: Operand, places: Operand) -> Expression:
    factor = _power_of_two(site, places.value) if isinstance(places, Term) else site.integer(1 << int(places))
    return site.held(site.cast(x) * factor) if "left" in site.name or "lshift" in site.name else site.cast(x) / factor


@rule("_to_copy convert_element_type")
def _convert(site: Site, x: Term, *_: object, **__: object) -> Expression:
    return site.cast(x)


def reinterpreted(site: Site, x: Term) -> Expression:
    if site.dtype.itemsize != x.fake.dtype.itemsize:
        raise InputError(f"a view of {x.fake.dtype} as {site.dtype}, which has another size, is not supported")
    return (
        x.value if site.dtype == x.fake.dtype else x.value.reinterpret(format_of(x.fake.dtype), format_of(site.dtype))
    )
