"""Traces a function for arguments of some shapes and dtypes, with torch's own tracer and decompositions."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import inspect
import operator
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

from .._native import Graph, HostTensor, InputError
from . import complex_numbers, movement, pointwise, reductions  # noqa: F401  (They register their rules.)
from .complex_numbers import Complex, as_real
from .terms import RULES, Site, Term, format_of
from .watch import Recording, Replaying, Stale, refusal

_MOST_KEPT = 256
_kept: collections.OrderedDict[Any, Trace] = collections.OrderedDict()
# Torch's tracer has global state.
_lock = threading.RLock()


def name_of(function: Callable[..., Any]) -> str:
    inner = function.func if isinstance(function, functools.partial) else function
    return str(getattr(inner, "__name__", type(inner).__name__)).strip("<>")


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(function.forward if isinstance(function, torch.nn.Module) else function)
    except ValueError:
        # Torch's built-in functions have none.
        return inspect.signature(lambda *x, **keywords: None)


def named_leaves(value: Any, name: str) -> dict[str, Any]:
    """What nested tuples, lists and dicts hold, under names such as "out0" and "weights_gate"."""
    if isinstance(value, Mapping):
        members = [(f"{name}_{key}" if name not in ("", "out") else str(key), member) for key, member in value.items()]
    elif isinstance(value, (list, tuple)):
        members = [(f"{name}{index}", member) for index, member in enumerate(value)]
    else:
        return {} if value is None else {name: value}
    return {key: leaf for own, member in members for key, leaf in named_leaves(member, own).items()}


def native(tensor: torch.Tensor) -> HostTensor:
    on_host = tensor.detach().cpu().resolve_neg()
    return HostTensor(on_host, on_host.data_ptr(), format_of(tensor.dtype), list(tensor.shape), list(on_host.stride()))


@dataclasses.dataclass
class Trace:
    graph: Graph
    inputs: list[str]
    """A name for each tensor among the arguments, in order."""
    returned: dict[str, str]
    """For each tensor that is returned, by its name in `named_leaves`: the output that it is."""
    outputs: dict[str, tuple[torch.Size, torch.dtype]]
    """Those that are returned, and then the other arguments that are changed in place."""
    constants: dict[str, torch.Tensor]
    is_current: Callable[[Callable[..., Any]], bool]

    def whole_graph(self) -> Graph:
        """With the values that the constants have now."""
        return self.graph.with_constants({name: native(tensor) for name, tensor in self.constants.items()})


@functools.cache
def _decompositions() -> dict[Any, Any]:
    kept = {*RULES, "polar", "complex"}
    return {op: rule for op, rule in decomposition_table.items() if _bare_name(op) not in kept}


def _bare_name(target: Any) -> str:
    name = str(getattr(target, "__name__", target)).partition(".")[0]
    return name if name in RULES or name == "index_copy" else name.removesuffix("_copy")


def _stored_in_16_bits(node: torch.fx.Node, results: Sequence[torch.fx.Node]) -> list[torch.dtype]:
    """A kernel that returns an f32 intermediate in 16 bits, such as a residual, may go on from what it stored."""
    if node in results or getattr(node.meta.get("val"), "dtype", None) != torch.float32:
        return []
    casts = [user for user in node.users if _bare_name(user.target) == "_to_copy" and user in results]
    return [cast.meta["val"].dtype for cast in casts if cast.meta["val"].itemsize == 2]


def _translate(
    module: torch.fx.GraphModule, names: Sequence[str], stand_ins: Mapping[int, torch.Tensor]
) -> tuple[Graph, list[Term], dict[str, Term], dict[str, torch.Tensor]]:
    """Gives the graph, the results, the arguments that were changed in place, and the constants."""
    graph = Graph()
    terms: dict[torch.fx.Node, Any] = {}
    inputs: dict[Any, str] = {}
    constants: dict[str, torch.Tensor] = {}
    changed: dict[str, Term] = {}
    for node in module.graph.nodes:
        if node.op == "placeholder":
            inputs[node], tensor = names[len(inputs)], node.meta["val"]
        elif node.op == "get_attr":
            tensor = operator.attrgetter(node.target)(module)
            constants[f"_{len(constants)}"] = as_real(stand_ins.get(id(tensor), tensor))
        else:
            continue
        shape, dtype = [*tensor.shape, *[2] * tensor.is_complex()], tensor.dtype.to_real()
        value = graph.input(inputs.get(node) or next(reversed(constants)), format_of(dtype), shape)
        terms[node] = complex_numbers.from_pairs(value, tensor) if tensor.is_complex() else Term(value, tensor)
    dtypes = {term.fake.dtype for term in terms.values() if isinstance(term, Term)}
    narrow = "bf16" if torch.bfloat16 in dtypes else "f16" if torch.float16 in dtypes else "f32"
    results = pytree.tree_leaves(list(module.graph.nodes)[-1].args)
    for node in module.graph.nodes:
        if node.op != "call_function":
            continue
        args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), terms.__getitem__)
        name, fakes = _bare_name(node.target), node.meta.get("val")
        try:
            if node.target is operator.getitem:
                terms[node] = args[0][args[1]]
            elif getattr(fakes, "dtype", torch.bool).is_complex or Complex in map(type, pytree.tree_leaves(args)):
                terms[node] = complex_numbers.translate(Site(graph, narrow, name, fakes), args, kwargs)
            elif name == "copy_" and node.args[0] in inputs:
                changed[inputs[node.args[0]]] = args[1]
            elif name == "copy_" and not args[0].fake._is_view():
                # Some decompositions work in place on a tensor of their own. Later nodes use this one.
                terms[node] = Term(RULES["copy"](Site(graph, narrow, "copy", fakes), *args), fakes)
            elif name not in RULES:
                raise InputError(f"{node.target} is not supported")
            elif isinstance(fakes, (list, tuple)):
                terms[node] = list(map(Term, RULES[name](Site(graph, narrow, name, fakes[0]), *args, **kwargs), fakes))
            else:
                terms[node] = Term(RULES[name](Site(graph, narrow, name, fakes), *args, **kwargs), fakes)
            for stored in _stored_in_16_bits(node, results):
                terms[node] = Term(terms[node].value.convert("may_round", format_of(stored)), fakes)
        except (InputError, TypeError) as error:
            raise refusal(node.meta.get("place", f" {name}"), error) from None
    return graph, [terms[node] for node in results], changed, constants


def _trace(function: Callable[..., Any], leaves: list[Any], structure: pytree.TreeSpec) -> Trace:
    places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]

    def arguments_with(tensors: Sequence[Any]) -> tuple[Any, Any]:
        filled = dict(zip(places, tensors, strict=True))
        return pytree.tree_unflatten([filled.get(place, leaf) for place, leaf in enumerate(others)], structure)

    # The caller's tensors are not kept alive.
    others = [None if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
    args, kwargs = arguments_with([torch.tensor(place, device="cpu") for place in places])
    labels = named_leaves(signature_of(function).bind(*args, **kwargs).arguments, "")
    by_place = {int(label): name for name, label in labels.items() if isinstance(label, torch.Tensor)}
    names = [by_place.get(place, f"input{place}") for place in places]
    seen: dict[str, Any] = {}

    def flat(*tensors: torch.Tensor) -> list[torch.Tensor]:
        args, kwargs = arguments_with(tensors)
        with Recording(tensors) as recording:
            results = named_leaves(function(*args, **kwargs), "out")
        for name, result in results.items():
            if not isinstance(result, torch.Tensor):
                raise InputError(
                    f"{name_of(function)} must return tensors, but its {name} is a {type(result).__name__}"
                )
            if result.is_complex():
                raise InputError(f"the {name} of {name_of(function)} is complex; return its torch.view_as_real")
        seen.update(recording=recording, results=results, tensors=tensors)
        return list(results.values())

    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.device("cpu") if torch.get_default_device().type != "cpu" else contextlib.nullcontext(),
        FakeTensorMode(allow_non_fake_inputs=True),
    ):
        fakes = [torch.empty(leaves[place].shape, dtype=leaves[place].dtype) for place in places]
        module = make_fx(torch.func.functionalize(flat), decomposition_table=_decompositions())(*fakes)
    recording, results, tensors = seen["recording"], seen["results"], seen["tensors"]
    stand_ins = {id(stand_in): tensor for tensor, stand_in, _ in recording.constants.values()}
    graph, terms, changed, constants = _translate(module, names, stand_ins)
    arguments = {id(tensor): name for tensor, name in zip(tensors, names, strict=True) if name in changed}
    returned = {
        key: arguments.get(id(result), f"{key}_result" if key in names else key) for key, result in results.items()
    }
    outputs = dict(zip(returned.values(), terms, strict=True)) | changed
    if not outputs:
        raise InputError(f"{name_of(function)} returns no tensor, and changes none in place")
    graph.expect_results([(name, term.value, format_of(term.fake.dtype)) for name, term in outputs.items()])

    def is_current(function: Callable[..., Any]) -> bool:
        args, kwargs = arguments_with(tensors)
        with contextlib.suppress(Stale), torch.no_grad():
            with Replaying(recording.log) as replaying:
                again = named_leaves(function(*args, **kwargs), "out")
            return (
                next(replaying.rest, None) is None
                and [(key, id(result)) for key, result in again.items()]
                == [(key, id(result)) for key, result in results.items()]
                and all((tensor.shape, tensor.dtype) == kind for tensor, _, kind in recording.constants.values())
            )
        return False

    return Trace(
        graph,
        names,
        returned,
        {name: (term.fake.shape, term.fake.dtype) for name, term in outputs.items()},
        constants,
        is_current,
    )


def trace(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Trace, dict[str, torch.Tensor]]:
    """Gives the trace, and the tensors among the arguments by name. The function never sees them.

    A trace is used again only if the function still makes the very same torch calls.
    """
    if not callable(function):
        raise TypeError(f"the reference must be a torch function, not a {type(function).__name__}")
    leaves, structure = pytree.tree_flatten((tuple(args), dict(kwargs)))
    kinds = tuple(
        (leaf.shape, leaf.dtype)
        if isinstance(leaf, torch.Tensor)
        else repr(leaf)
        if isinstance(leaf, (int, float, str))
        else id(leaf)
        for leaf in leaves
    )
    key = getattr(function, "__code__", name_of(function)), repr(structure), kinds
    with _lock:
        if key not in _kept or not _kept[key].is_current(function):
            _kept[key] = _trace(function, leaves, structure)
        _kept.move_to_end(key)
        found = _kept[key]
        if len(_kept) > _MOST_KEPT:
            _kept.popitem(last=False)
    tensors = (as_real(leaf) for leaf in leaves if isinstance(leaf, torch.Tensor))
    return found, dict(zip(found.inputs, tensors, strict=True))
