"""Faults that take a GPU, in Triton kernels. This process must outlive them all."""

from pathlib import Path

import plain_kernels as plain
import pytest
import torch

import radiance_oracle as ro

if not torch.cuda.is_available():
    pytest.skip("there is no GPU", allow_module_level=True)

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["x_pitch", "out_pitch"], do_not_specialize_on_alignment=["x", "out"])
def l2norm_rows(x, out, x_pitch, out_pitch, eps, FAULT: tl.constexpr):
    row = tl.program_id(0) if FAULT == "wraps" else tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, 128)
    is_live = columns < 96
    loaded = tl.load(x + row * x_pitch + columns, columns < (128 if FAULT == "overreads" else 96), 0, volatile=True)
    values = tl.where(is_live, loaded.to(tl.float32), 0)
    if FAULT == "hangs":
        while tl.load(x, volatile=True).to(tl.float32) != 12345:
            values += 1
    tl.store(out + row * out_pitch + columns, values * tl.rsqrt(tl.sum(values * values) + eps), is_live)


def l2norm(call, fault=""):
    if call.x.stride(1) != 1:
        raise ro.Decline("contiguous rows only")
    l2norm_rows[(len(call.x),)](call.x, call.out, call.x.stride(0), call.out.stride(0), call.eps, fault)


def run(function, **options):
    return ro.run("l2norm", function, device="cuda", channels=96, dtype="bf16", **{"failure_limit": 1, **options})


def test_a_right_triton_kernel_meets_everything():
    report = run(l2norm)
    assert report.ok and report.counts["pass"] > 100 and not report.notes, report
    for feature in ("launch=graph", "fence=end", "offsets past 2^31"):
        assert feature not in report.not_covered["l2norm"]


@pytest.mark.parametrize("start", ["", "torch.cuda.is_available()", "torch.ones(1, device='cuda')"])
def test_workers_start_whatever_the_caller_has_done_with_the_gpu(python, start):
    script = f"""
import sys, threading, torch, radiance_oracle as ro
sys.path.insert(0, {str(Path(plain.__file__).parent)!r})
import plain_kernels as plain
lock = threading.Lock()
{start}
def locked(call):
    with lock:
        return plain.l2norm(call)
report = ro.run("l2norm", locked, cases=6)
print(report.counts["pass"], report.notes, "on the CPU" in str(report))
"""
    assert python("-c", script).stdout == "6 [] False\n"


def test_a_traced_op_may_have_its_weights_on_the_gpu():
    norm = torch.nn.RMSNorm(96, eps=1e-6, device="cuda", dtype=torch.bfloat16)
    gain = torch.rand(96, device="cuda").bfloat16()

    def scaled(x):
        return norm(x) * gain

    op = ro.op(scaled, x="rows 96", dtypes=torch.bfloat16)
    assert ro.assert_correct(op, lambda call: scaled(call.x), device="cuda", cases=6).counts["pass"] == 6


def test_a_dropped_read_past_the_end_faults_and_is_shrunk():
    assert "fence=end" in run(lambda call: l2norm(call, "overreads")).failures[0].shrunk
    assert torch.ones(1, device="cuda").item() == 1


def halving(**options):
    @triton.autotune([triton.Config({}, num_warps=warps) for warps in (1, 2)], key=[], **options)
    @triton.jit
    def halve(out, pitch):
        places = out + tl.program_id(0).to(tl.int64) * pitch + tl.arange(0, 128)
        is_live = tl.arange(0, 128) < 96
        tl.store(places, tl.load(places, is_live) * 0.5, is_live)

    def tuned(call):
        out = (plain.l2norm(call) * 2).contiguous()
        halve[(len(out),)](out, 96)
        return out

    return tuned


def test_an_autotuner_must_restore_what_it_changes():
    options = {"cases": 3, "values": "ordinary", "shrink": False}
    assert run(halving(), **options).counts["fail"] == 1
    assert run(halving(restore_value=["out"]), **options).ok


def test_an_offset_in_32_bits_is_caught():
    assert "pitch:" in run(lambda call: l2norm(call, "wraps"), shrink=False).failures[0].case


def test_a_hang_is_stopped():
    assert "the kernel hangs" in str(run(lambda call: l2norm(call, "hangs"), cases=1, timeout=2, shrink=False))


def test_the_wrong_stream_is_caught():
    def on_the_default_stream(call):
        with torch.cuda.stream(torch.cuda.default_stream()):
            l2norm(call)

    assert "stream other than" in str(run(on_the_default_stream, launch="graph", shrink=False))


def test_a_value_baked_in_at_capture_is_caught():
    copies = {}

    def caches_its_input(call):
        if not torch.cuda.is_current_stream_capturing():
            copies["x"] = call.x.float()
        x = copies["x"]
        return (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + call.eps)).to(call.x.dtype)

    assert "baked in at capture" in str(run(caches_its_input))


@pytest.mark.parametrize("workers", [None, 0])
@pytest.mark.parametrize("wait", [lambda call: call.x[0, 0].item(), lambda call: torch.cuda.synchronize()])
def test_waiting_for_the_gpu_is_no_fault(wait, workers):
    def waits(call):
        wait(call)
        return plain.l2norm(call)

    report = run(waits, cases=20, workers=workers)
    assert report.counts["pass"] == 20
    assert "launch=graph" in str(report).partition("not covered")[2]
    assert torch.rand(1, device="cuda").item() < 1


@pytest.mark.parametrize("kernel", plain.ALL, ids=lambda kernel: kernel.name)
def test_a_plain_torch_function_passes(kernel):
    ro.assert_correct(kernel.op, kernel, device="cuda", cases=20)
