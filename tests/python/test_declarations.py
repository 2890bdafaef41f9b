"""Which cases a kernel meets, and in what form."""

import plain_kernels as plain
import pytest
import torch
from torch.nn import functional

import radiance_oracle as ro


def observe(op, look, **options):
    """What `look` makes of each call."""
    seen = []

    def spy(call):
        seen.append(look(call))

    ro.run(op, spy, **{"device": "cpu", "cases": 40, "workers": 0, "failure_limit": 1000, "shrink": False, **options})
    return set(seen)


def test_parameters_have_python_types():
    types = observe(
        "gdn_decode", lambda call: tuple(map(type, (call.scale, call.l2norm, call.null_slot, call.pad_rows)))
    )
    assert types == {(float, int, int, str)}
    assert observe("gdn_decode", lambda call: call.l2norm) == {0, 1}


def test_an_absent_operand_is_none():
    assert observe("skinny_gemm", lambda call: call.bias is None) == {True, False}
    assert observe("skinny_gemm", lambda call: call.bias is None, bias=False) == {True}


def test_operands_are_strided_and_sometimes_unaligned():
    seen = observe("l2norm", lambda call: (call.x.is_contiguous(), call.x.data_ptr() % 16 == 0), cases=100)
    assert len(seen) == 4


def test_cases_can_be_narrowed():
    seen = observe("l2norm", lambda call: (call.x.dtype, call.x.shape[1]), dtype=torch.float16, channels=[64, 128])
    assert seen == {(torch.float16, 64), (torch.float16, 128)}
    assert observe("l2norm", lambda call: call.x.stride(0), channels=8, x_layout="pitch:100") == {100}
    assert observe("gdn_gating", lambda call: len(call.a), tokens=7) == {7}


def test_a_model_gives_its_shapes_and_pitch():
    seen = observe(
        "causal_conv1d_prefill",
        lambda call: (call.x.shape, call.x.stride(0)),
        model="qwen3.5-27b",
        tp=2,
        tokens=9,
        extra_rows=0,
        cases=1,
    )
    assert seen == {((9, 5120), 8192)}


def test_other_ways_of_padding_must_be_declared():
    def look(call):
        return call.null_slot, call.pad_rows

    assert observe("causal_conv1d_prefill", look) == {(0, "free")}
    assert observe("causal_conv1d_prefill", look, null_slot=-1, pad_rows="zero") == {(-1, "zero")}
    assert ro.run("causal_conv1d_prefill", plain.conv_prefill, device="cpu", cases=20, pad_rows="untouched").ok
    assert not ro.run("causal_conv1d_prefill", plain.conv_prefill, device="cpu", cases=20, pad_rows="zero").ok


def test_a_case_that_the_kernel_does_not_serve_is_declined():
    narrow = ro.kernel("l2norm", channels=64)(plain.l2norm)
    assert ro.run("l2norm", narrow, device="cpu", case="l2norm channels=64").ok
    assert ro.run("l2norm", narrow, device="cpu", case="l2norm channels=32").counts["declined"] == 1


def test_a_kernel_that_ignores_a_switch_fails_unless_it_declares_or_declines():
    def silu_only(call):
        return (plain.normalized(call) * functional.silu(call.z.float())).to(call.x.dtype)

    report = ro.run("gated_rmsnorm", silu_only, device="cpu", cases=20)
    assert report.exit_code == 1
    assert 'declare activation="silu"' in str(report)
    assert ro.run("gated_rmsnorm", silu_only, device="cpu", cases=20, activation="silu").ok
    assert ro.run("gated_rmsnorm", plain.gated_rmsnorm, device="cpu", cases=20).notes == []


def test_a_kernel_that_ignores_a_number_is_wrong():
    def fixed_eps(call):
        x = call.x.float()
        return (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)).to(call.x.dtype)

    assert not ro.run("l2norm", fixed_eps, device="cpu", cases=30).ok


@pytest.mark.parametrize("value", ["f32", "dtype"])
def test_a_kernel_may_choose_an_open_output_dtype(value):
    def own_beta(call):
        g, beta = plain.gates(call)
        return {"g": g, "beta": beta if value == "f32" else beta.to(call.b.dtype)}

    report = ro.run("gdn_gating", own_beta, device="cpu", cases=30)
    assert (report.ok, report.counts["declined"]) == (True, 0)
    assert not ro.run("gdn_gating", own_beta, device="cpu", cases=30, beta_dtype=["f32", "dtype"]).ok


def test_a_recipe_is_held_to():
    def rounds_beta(call):
        g, beta = plain.gates(call)
        return {"g": g, "beta": beta.to(call.b.dtype).to(call.beta.dtype)}

    assert ro.run("gdn_gating", rounds_beta, device="cpu", cases=20).ok
    assert not ro.run("gdn_gating", ro.kernel("gdn_gating", recipe="plain")(rounds_beta), device="cpu", cases=20).ok


@pytest.mark.parametrize(
    ("op", "options", "message"),
    [
        ("l3norm", {}, "l3norm"),
        ("gdn_gating", {}, "is a kernel of l2norm"),
        ("l2norm", {"chanels": 4}, "no setting 'chanels'"),
        ("l2norm", {"dtype": "i32"}, "must be one of"),
        ("l2norm", {"dtype": []}, "no value"),
        ("l2norm", {"cases": 0}, "at least 1"),
        ("l2norm", {"shard": (3, 2)}, "shard"),
        ("l2norm", {"tp": 2}, "goes with model"),
        ("l2norm", {"model": "gpt"}, "gpt"),
        ("l2norm", {"recipe": "sloppy"}, "sloppy"),
        ("l2norm", {"laws": ["gravity"]}, "gravity"),
        ("l2norm", {"device": "hip"}, "ROCm"),
    ],
)
def test_bad_usage_names_its_cause(op, options, message):
    with pytest.raises(ro.InputError, match=message):
        ro.run(op, plain.l2norm, **{"device": "cpu", **options})


def test_an_absent_gpu_is_no_pass():
    with pytest.raises(ro.NoDevice):
        ro.run("l2norm", plain.l2norm, device="cuda:99")


def test_the_catalogue_is_described():
    assert "gdn_prefill" in [op.name for op in ro.ops()]
    state = next(operand for operand in ro.find_op("gdn_decode").operands if operand.name == "state")
    assert (state.direction, state.optional) == ("state", False)
