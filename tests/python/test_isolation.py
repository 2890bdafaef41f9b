"""Faults that values alone do not show, in Python kernels on the CPU."""

import ctypes
import itertools
import os
import subprocess
import time
from pathlib import Path

import plain_kernels as plain
import pytest
import torch

import radiance_oracle as ro

either_way = pytest.mark.usefixtures("_either_way")


def run(function, op="l2norm", **options):
    return ro.run(op, function, **{"device": "cpu", "cases": 40, **options})


def peek(address):
    return ctypes.string_at(address, 1)


def span_bytes(tensor):
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()


@either_way
def test_a_crash_costs_one_case_and_is_shrunk():
    def dies_when_wide(call):
        if call.x.shape[1] > 40:
            os.abort()
        return plain.l2norm(call)

    report = run(dies_when_wide, failure_limit=100, save_to="saved")
    assert report.counts["crashed"] + report.counts["pass"] == 40
    assert min(report.counts["crashed"], report.counts["pass"]) > 5
    assert report.failures[0].shrunk == "l2norm channels=41"
    assert "signal 6" in str(report)
    assert ro.replay("l2norm", dies_when_wide, "saved", device="cpu").counts["crashed"] == 1
    assert ro.replay("l2norm", plain.l2norm, "saved", device="cpu").ok


@either_way
def test_a_hang_is_stopped():
    def spins(call):
        while True:
            pass

    report = run(spins, case="l2norm", timeout=0.3, shrink=False)
    assert "the kernel hangs" in str(report)


def test_waiting_for_a_compiler_is_no_hang():
    def builds(call):
        subprocess.run(["sleep", "1.2"], check=True)
        return plain.l2norm(call)

    def sleeps(call):
        time.sleep(10)
        return plain.l2norm(call)

    assert run(builds, case="l2norm", timeout=0.5).ok
    assert not run(sleeps, case="l2norm", timeout=0.5, shrink=False).ok


def test_a_compiler_that_never_ends_is_stopped_with_its_worker():
    def stuck(call):
        subprocess.run(["sh", "-c", "echo $$ > child; exec sleep 1000"], check=True)

    assert "the kernel hangs" in str(run(stuck, case="l2norm", timeout=0.3, shrink=False))
    status = Path(f"/proc/{int(Path('child').read_text())}/stat")
    time.sleep(0.5)
    assert not status.exists() or status.read_text().split()[2] == "Z"


@either_way
def test_a_dropped_read_past_the_end_faults():
    def reads_too_far(call):
        peek(call.x.data_ptr() + span_bytes(call.x) + 16)
        return plain.l2norm(call)

    report = run(reads_too_far)
    assert report.failures[0].shrunk == "l2norm fence=end"
    assert "past the end of x" in str(report)


def test_a_row_offset_in_32_bits_is_caught_unless_it_is_declared():
    def wraps(call):
        for row in range(min(len(call.x), 64)):
            peek(call.x.data_ptr() + ctypes.c_int32(row * call.x.stride(0)).value * call.x.element_size())
        return plain.l2norm(call)

    report = run(wraps, cases=100)
    assert "an offset overflows 32 bits" in str(report)
    assert "far_offsets=False" in report.notes[0]
    assert run(wraps, cases=100, far_offsets=False).ok


def test_a_slot_offset_in_32_bits_is_caught():
    def wraps(call):
        pool = call.conv_state
        for slot in call.slot.tolist():
            wrapped = pool.data_ptr() + ctypes.c_int32(slot * pool.stride(0)).value * pool.element_size()
            if slot > 0:
                ctypes.memmove(pool[slot].data_ptr(), wrapped, pool[slot].nbytes)
        plain.conv_prefill(call)

    report = run(wraps, "causal_conv1d_prefill", cases=100, conv_state_layout="dense")
    assert "a slot's offset overflows 32 bits" in str(report)


def test_copying_the_whole_pool_is_right():
    def functional(call):
        plain.conv_prefill(call)
        return {"conv_state": call.conv_state.clone()}

    report = run(functional, "causal_conv1d_prefill")
    assert report.counts["pass"] == 40
    assert report.notes == ["functional touches slots that no sequence owns, so far slots were not tested"]
    pinned = run(functional, "causal_conv1d_prefill", case="causal_conv1d_prefill lengths=1,1 slot_reach=2^32")
    assert pinned.counts["declined"] == 1


def test_metadata_cached_by_address_is_caught():
    cached = {}

    def remembers(call):
        bounds = cached.setdefault((call.case, call.cu_seqlens.data_ptr()), call.cu_seqlens.tolist())
        for begin, end in itertools.pairwise(bounds):
            for first in range(begin, end, 64):
                rows = slice(first, min(first + 64, end))
                call.out[rows] = call.g[rows].cumsum(0)

    assert "launch=graph" in run(remembers, "gdn_cumsum").failures[0].shrunk
    assert run(remembers, "gdn_cumsum", launch="eager").ok


def test_changing_the_nans_of_an_unused_slot_fails_and_is_explained():
    def through_f32(call):
        plain.conv_prefill(call)
        call.conv_state.copy_(call.conv_state.float())

    def spoils_the_null_slot(call):
        plain.conv_prefill(call)
        call.conv_state[0] = torch.nan

    assert "one NaN became another" in str(run(through_f32, "causal_conv1d_prefill"))
    assert not run(spoils_the_null_slot, "causal_conv1d_prefill").ok


def test_refusing_every_pitch_is_not_blamed_on_32_bits():
    def wants_dense(call):
        assert call.x.is_contiguous()
        return plain.l2norm(call)

    report = run(wants_dense, case="l2norm rows=4 x.layout=pitch:1610616832")
    assert report.failures[0].shrunk == "l2norm rows=2 x.layout=pad:16"
    assert "32" not in " ".join(report.failures[0].details["notes"] + report.notes)


@either_way
def test_torch_compile_never_falls_back_to_eager_mode():
    def doubles(graph, _):
        return lambda *operands: [2 * result for result in graph(*operands)]

    @torch.compile(backend=doubles, dynamic=False)
    def halved_norm(x, eps):
        x = x.float()
        return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + eps) / 2

    assert run(lambda call: halved_norm(call.x, call.eps), cases=12, dtype="f32", values="ordinary", workers=1).ok


SCRIPT = """
import ctypes, torch, triton, triton.language as tl
import radiance_oracle as ro

print("the script ran")
import radiance_oracle.isolation
ro.isolation._become_worker = None  # No fork of this process can start, so the kernel is sent.
libc = ctypes.CDLL("libc.so.6")
libc.memchr.argtypes = [ctypes.POINTER(ctypes.c_char), ctypes.c_int, ctypes.c_size_t]
absolute = libc.labs
absolute.argtypes, absolute.restype = [ctypes.c_long], ctypes.c_long

@triton.jit
def twice(value):
    return 2 * value

@triton.jit(do_not_specialize=["x"])
def entry(x, BLOCK: tl.constexpr):
    tl.store(x, twice(tl.load(x)))

def dies(call):
    assert "twice" in entry.src and entry.cache_key and entry.params[0].do_not_specialize
    assert absolute(-1 << 40) == 1 << 40
    libc.memchr(ctypes.cast(8, libc.memchr.argtypes[0]), 0, 1)

print(ro.run("l2norm", dies, device="cpu", cases=1))
"""


def test_a_script_without_a_main_guard_sends_its_triton_and_ctypes_kernels(python):
    pytest.importorskip("triton")
    Path("script.py").write_text(SCRIPT)
    finished = python("script.py")
    assert finished.stdout.count("the script ran") == 1
    assert "through a null pointer" in finished.stdout
