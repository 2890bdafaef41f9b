"""Peak memory of `radiance-diff check`: over folders of many calls, and for one large call.

    python benchmarks/memory.py [path/to/radiance-diff]

It needs torch, safetensors and 2 GB of temporary files.
"""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

# One rank of Qwen3.5-27B at TP2.
TOKENS, KEY_HEADS, VALUE_HEADS, HEAD_SIZE = 3296, 8, 24, 128
PERIOD = 103  # Large calls repeat this many tokens, so that their right outputs are cheap to make.

# A child's peak counts the process that forked it, so a bare interpreter does the forking.
MEASURE = """
import resource, subprocess, sys
status = subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL).returncode
print(status, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)
"""

Call = tuple[dict[str, Tensor], dict[str, Tensor]]


def peak_megabytes(*command: object) -> float:
    output = subprocess.check_output([sys.executable, "-S", "-c", MEASURE, *map(str, command)])
    status, peak = map(int, output.split())
    if status != 0:
        sys.exit(f"{command} exited with {status}")
    return peak / 1e6


def write(path: Path, op: str, call: Call, **meta: int) -> None:
    groups = zip(("inputs", "outputs"), call, strict=True)
    tensors = {f"{group}/{name}": tensor for group, members in groups for name, tensor in members.items()}
    save_file(tensors, path, {"op": op, "meta": json.dumps(meta)})


def repeated(tensors: dict[str, Tensor], tokens: int) -> dict[str, Tensor]:
    return {name: torch.cat([tensor] * (tokens // PERIOD)) for name, tensor in tensors.items()}


def gated_rmsnorm(tokens: int, heads: int = VALUE_HEADS) -> Call:
    x, z = torch.randn(2, PERIOD * heads, HEAD_SIZE).bfloat16()
    weight = torch.randn(HEAD_SIZE)
    out = torch.nn.functional.rms_norm(x.float(), [HEAD_SIZE], weight, 1e-6) * torch.nn.functional.silu(z.float())
    return repeated({"x": x, "z": z}, tokens) | {"weight": weight}, repeated({"out": out.bfloat16()}, tokens)


def gdn_prefill(tokens: int) -> Call:
    """One long sequence, whose state decays to nothing at the start of each period."""
    q, k = torch.nn.functional.normalize(torch.randn(2, PERIOD, KEY_HEADS, HEAD_SIZE), dim=-1).bfloat16()
    v = torch.randn(PERIOD, VALUE_HEADS, HEAD_SIZE).bfloat16()
    g, beta = -torch.rand(PERIOD, VALUE_HEADS) / 20, torch.rand(PERIOD, VALUE_HEADS)
    g[0] = -60
    state, out = torch.zeros(VALUE_HEADS, HEAD_SIZE, HEAD_SIZE), torch.empty_like(v)
    queries, keys = (x.float().repeat_interleave(VALUE_HEADS // KEY_HEADS, dim=1)[..., None] for x in (q, k))
    for token, key in enumerate(keys):
        state *= g[token].exp()[:, None, None]
        state += beta[token, :, None, None] * (v[token, ..., None] - state @ key) * key.mT
        out[token] = (state @ queries[token])[..., 0] * HEAD_SIZE**-0.5
    inputs = repeated({"q": q, "k": k, "v": v, "g": g, "beta": beta}, tokens) | {
        "cu_seqlens": torch.tensor([0, tokens])
    }
    return inputs, repeated({"out": out}, tokens) | {"final_state": state[None]}


def measure_folders(program: str, folder: Path) -> None:
    print("| Calls | Peak, MB | With --html, MB | compare, MB |\n|---|---|---|---|")
    call, written = gated_rmsnorm(PERIOD, heads=1), 0
    for count in (1_000, 10_000):
        for index in range(written, count):
            write(folder / f"{index}.safetensors", "gated_rmsnorm", call, step=index // 48, layer=index % 48, rank=0)
        written = count
        commands = [("check", folder), ("check", folder, "--html", "/dev/null"), ("compare", folder, folder)]
        print(f"| {count:,} |", *(f"{peak_megabytes(program, *command):.0f} |" for command in commands))


def measure_call(program: str, path: Path, make: Callable[[int], Call], tokens: int) -> None:
    write(path, make.__name__, make(tokens))
    size, peak = path.stat().st_size / 1e6, peak_megabytes(program, "check", path)
    print(f"| {make.__name__} | {tokens:,} | {size:.0f} | {peak:.0f} | {2 * size + 100:.0f} |")


def main() -> None:
    program = sys.argv[1] if len(sys.argv) > 1 else "build/bin/radiance-diff"
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        measure_folders(program, Path(folder))
    print("\n| Op | Tokens | File, MB | Peak, MB | Twice the file plus 100, MB |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for make in (gated_rmsnorm, gdn_prefill):
            for tokens in (TOKENS, 10 * TOKENS):
                measure_call(program, Path(folder, "call.safetensors"), make, tokens)


if __name__ == "__main__":
    main()
