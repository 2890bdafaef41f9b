"""Times a peer as `radiance-diff bench` times our kernels: under graph replay, on buffers that are not in cache."""

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass

import torch

ROTATED_BYTES = 256 << 20
MOST_COPIES = 128
ROUNDS = 7

Launch = Callable[[], object]


@dataclass(frozen=True)
class Peer:
    name: str
    prepare: Callable[[], Launch]
    """Allocates one set of operands on the GPU, and returns what launches the peer on them."""


@dataclass(frozen=True)
class Comparison:
    kernel: str
    """One of our kernels, as `radiance-diff kernels` lists it."""
    shape: str
    """What the table calls the case."""
    case: str
    """Its case line."""
    peers: tuple[Peer, ...] = ()
    """The table shows the fastest."""
    tuned: bool = True
    moved: int | None = None
    """The bytes that it reads and writes, if that is less than its operands hold."""


def random(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.randn(shape, dtype=dtype, device="cuda")


def integers(values: list[int]) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.int32, device="cuda")


def microseconds_per_launch(peer: Peer, bytes_moved: int) -> float:
    copies = min(max(math.ceil(ROTATED_BYTES / bytes_moved), 2), MOST_COPIES)
    launches = [peer.prepare() for _ in range(copies)]
    launches[0]()  # Compiles and tunes.
    torch.cuda.synchronize()
    per_replay = math.ceil(32 / copies) * copies
    graph = torch.cuda.CUDAGraph()
    # Holding on to results makes the outputs that a peer allocates rotate too.
    results: list[object] = [None] * copies
    with torch.cuda.graph(graph):
        for i in range(per_replay):
            results[i % copies] = launches[i % copies]()

    def time(replays: int) -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        for _ in range(replays):
            graph.replay()
        end.record()
        end.synchronize()
        return 1000 * float(start.elapsed_time(end))

    time(2)
    replays = 1 + int(5000 / time(1))
    return statistics.median(time(replays) for _ in range(ROUNDS)) / (replays * per_replay)


def copy_bandwidth(size: int) -> float:
    """Of a kernel that reads `size` bytes and writes as many, in GB/s. At large sizes it beats the driver's copy."""

    def prepare() -> Launch:
        source, destination = (random(size // 4, dtype=torch.float32) for _ in range(2))
        return lambda: torch.neg(source, out=destination)

    return 2 * size / microseconds_per_launch(Peer("copy", prepare), 2 * size) / 1000
