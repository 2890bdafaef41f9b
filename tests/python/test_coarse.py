"""Torch code in 16 bits: what passes, what is coarse, and what `accept` lets through."""

import types

import plain_kernels as plain
import pytest
import torch
import torch.nn.functional as F

import radiance_oracle as ro

QUICKLY = {"device": "cpu", "cases": 24, "workers": 0, "far_offsets": False, "shrink": False, "rows": [1, 5, 40]}


def gate(call):
    return F.silu(call.z.float()) if call.activation == "silu" else call.z.float().sigmoid()


def normalized(call):
    x = call.x.float()
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + call.eps)


def as_in_transformers(call):
    return (call.weight * normalized(call).to(call.x.dtype) * gate(call)).to(call.x.dtype)


def all_in_bf16(call):
    return (normalized(call).bfloat16() * call.weight.bfloat16() * gate(call).bfloat16()).to(call.x.dtype)


def without_last_term(call):
    x = call.x.float()
    factor = torch.rsqrt(x[:, :-1].square().sum(-1, keepdim=True) / x.shape[-1] + call.eps)
    return ((x * factor).bfloat16() * call.weight * gate(call)).to(call.x.dtype)


def test_transformers_norm_passes():
    ro.assert_correct("gated_rmsnorm", as_in_transformers, **QUICKLY)


def test_a_coarse_kernel_passes_with_what_the_report_says():
    report = ro.run("gated_rmsnorm", all_in_bf16, **QUICKLY)
    assert (report.exit_code, report.counts["fail"]) == (1, 0), report
    assert len(report.coarse) > 3
    assert report.accept == ["gated_rmsnorm:coarse"]
    ro.assert_correct("gated_rmsnorm", all_in_bf16, accept=report.accept, **QUICKLY)


def test_a_lost_term_is_wrong_whatever_is_accepted():
    assert ro.run("gated_rmsnorm", without_last_term, accept="coarse", **QUICKLY).counts["fail"] > 0


@pytest.mark.parametrize("name", ["a", "b", "A_log"])
def test_one_head_with_the_gate_of_another_is_wrong_in_every_case_that_shows_it(name):
    def decode(call):
        gates = getattr(call, name).clone()
        gates[..., -1] = gates[..., 0]
        operands = ("q", "k", "v", "a", "b", "A_log", "dt_bias", "state", "slot", "cu_seqlens", "num_accepted", "out")
        fields = {each: getattr(call, each) for each in (*operands, "scale", "l2norm", "eps", "null_slot")}
        return plain.decode(types.SimpleNamespace(**fields | {name: gates}))

    options = {"cases": 60, "failure_limit": 60, "where": "tokens<=6", "launch": "eager"}
    report = ro.run("gdn_decode", decode, device="cpu", workers=0, far_offsets=False, shrink=False, **options)
    assert report.counts["fail"] > 20
    assert (report.counts["coarse"], report.counts["crashed"]) == (0, 0)


def test_a_rounded_factor_is_no_gain_where_tiny_values_make_it_constant():
    def l2norm(call):
        x = call.x.float()
        return (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + call.eps).bfloat16()).to(call.x.dtype)

    report = ro.run("l2norm", l2norm, **QUICKLY | {"cases": 120, "rows": [48], "channels": [128]})
    assert report.counts["fail"] == 0
    assert "looked wrong but left that open" in report.to_json()


def test_check_and_replay_accept(tmp_path):
    path = tmp_path / "call.h5"
    ro.record("gated_rmsnorm", all_in_bf16, "gated_rmsnorm rows=16 channels=128", path, device="cpu", workers=0)
    assert ro.check(path).counts["coarse"] == 1
    assert ro.check(path, accept="coarse").ok
    assert ro.replay("gated_rmsnorm", all_in_bf16, path, device="cpu", workers=0, accept="coarse").ok
    with pytest.raises(ro.InputError, match="cannot accept"):
        ro.check(path, accept="corse")


def test_a_traced_function_has_a_coarse_form():
    x = torch.randn(32, 64, generator=torch.Generator().manual_seed(0))
    in_bf16 = (1 / (1 + (-x.bfloat16()).exp())).float()
    with pytest.raises(AssertionError, match="the kernel is coarse"):
        ro.assert_close(in_bf16, torch.sigmoid, x)
    ro.assert_close(in_bf16, torch.sigmoid, x, accept="coarse")
    with pytest.raises(AssertionError, match="the kernel is wrong"):
        ro.assert_close(in_bf16.roll(1, -1), torch.sigmoid, x, accept="coarse")
