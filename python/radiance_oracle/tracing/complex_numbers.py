"""Complex tensors, as rotary embeddings use them: each is a real and an imaginary part."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch.utils import _pytree as pytree

from .._native import Expression, InputError, concatenate
from .terms import RULES, Site, Term

# Each acts on either part alone.
_LINEAR = {"view", "_unsafe_view", "squeeze", "unsqueeze", "clone", "alias", "detach", "expand", "permute", "transpose"}
_LINEAR |= {"t", "slice", "select", "cat", "repeat", "index", "index_select", "add", "sub", "neg", "sum", "_to_copy"}


@dataclasses.dataclass(frozen=True)
class Complex:
    real: Term
    imaginary: Term


def as_real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def from_pairs(pairs: Expression, fake: torch.Tensor) -> Complex:
    part = _part_of(fake)
    return Complex(*(Term(pairs.slice(-1, place, 1).reshape(list(fake.shape)), part) for place in (0, 1)))


def _part_of(fake: torch.Tensor) -> torch.Tensor:
    return torch.empty(fake.shape, dtype=fake.dtype.to_real(), device="meta")


def _parts(site: Site, x: Any) -> tuple[Any, Any]:
    if isinstance(x, Complex):
        return x.real, x.imaginary
    if site.name in ("add", "sub", "mul") and not isinstance(x, Term):
        return x.real, x.imag
    if isinstance(x, Term) and not site.name.startswith("index"):
        return x, Term(site.cast(0).expand(x.value.shape), site.fake.new_empty(x.fake.shape))
    return x, x


def translate(whole: Site, args: Any, kwargs: Any) -> Complex | Term:
    """Of an operator that takes or gives a complex tensor."""
    refusal = InputError("it is not supported for complex numbers")
    if not isinstance(whole.fake, torch.Tensor):
        raise refusal
    site, name = dataclasses.replace(whole, fake=_part_of(whole.fake)), whole.name
    if name == "view_as_complex":
        return from_pairs(args[0].value, whole.fake)
    if name == "view_as_real":
        pairs = [part.value.reshape([*site.shape[:-1], 1]) for part in _parts(site, args[0])]
        return Term(concatenate(pairs, -1), whole.fake)
    if name == "complex":
        parts = [site.cast(part) for part in args]
    elif name == "polar":
        parts = [site.held(args[0].value * site.held(args[1].value.apply(wave))) for wave in ("cos", "sin")]
    elif name in ("_conj", "conj_physical", "_conj_physical"):
        parts = [args[0].real.value, -args[0].imaginary.value]
    elif name == "mul":
        (a, b), (c, d) = (map(site.cast, _parts(site, x)) for x in args)
        parts = [site.held(a * c - b * d), site.held(a * d + b * c)]
    elif name in _LINEAR and whole.fake.is_complex():
        leaves, structure = pytree.tree_flatten(args)
        sides = zip(*(_parts(site, leaf) for leaf in leaves), strict=True)
        parts = [RULES[name](site, *pytree.tree_unflatten(side, structure), **kwargs) for side in sides]
    else:
        raise refusal
    return Complex(*(Term(part.expand(site.shape), site.fake) for part in parts))
