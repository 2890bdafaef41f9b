"""Tells which layer of a model each of its modules belongs to."""

from __future__ import annotations

from torch import nn

CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def layer_numbers(root: nn.Module) -> dict[int, int]:
    """By each module's id. A layer is a numbered member, with parts of its own, of an outermost container."""
    numbers: dict[int, int] = {}
    seen: set[int] = set()

    def search(module: nn.Module) -> None:
        seen.add(id(module))
        for name, child in module.named_children():
            if isinstance(module, CONTAINERS) and name.isdecimal() and any(True for _ in child.children()):
                for part in child.modules():
                    # A module that several layers share, such as vLLM's rope, takes the layer of its caller.
                    numbers[id(part)] = -1 if id(part) in numbers else int(name)
            elif id(child) not in seen:
                search(child)

    # One layer that is called by itself may hold a list of experts.
    if not any(isinstance(vars(module).get("layer_idx"), int) for module in (root, *root.children())):
        search(root)
    return {key: number for key, number in numbers.items() if number >= 0 and key not in seen}
