"""ro.op and @capture(function): a torch function gets all that a built-in op does."""

import subprocess
import sys
import textwrap
import threading

import pytest
import torch
import torch.nn.functional as F

import radiance_oracle as ro
from radiance_oracle.program import PATH

pytestmark = pytest.mark.filterwarnings("ignore::radiance_oracle.NotCheckedWarning")


def layer_norm(x, weight, bias, eps=1e-5):
    return F.layer_norm(x, x.shape[-1:], weight, bias, eps)


def fused(call, columns=None):
    x = call.x.float()
    mean = x[:, :columns].mean(-1, keepdim=True)
    scale = ((x - mean).square().mean(-1, keepdim=True) + call.eps).rsqrt()
    return ((x - mean) * scale * call.weight.float() + call.bias.float()).to(call.x.dtype)


@pytest.fixture(scope="module")
def norm():
    return ro.op(layer_norm, x="rows hidden", weight="hidden", bias="hidden", eps=[1e-5, 1e-2])


def program(*arguments):
    return subprocess.run([PATH, *map(str, arguments)], capture_output=True, text=True, check=False)


def test_a_right_kernel_passes_on_long_axes_and_odd_layouts(norm):
    report = ro.assert_correct(norm, fused, device="cpu", laws=["rerun"])
    assert report.counts["pass"] >= 90
    assert any(".layout=" in result.case for result in report.results)
    sizes = [int(word[7:]) for result in report.results for word in result.case.split() if word.startswith("hidden=")]
    assert max(sizes) >= 8192


def test_a_failure_is_shrunk_saved_and_judged_again_with_no_python(norm, tmp_path):
    report = ro.run(norm, lambda call: fused(call, 1024), device="cpu", save_to=tmp_path, failure_limit=1)
    assert "hidden=1025" in report.failures[0].shrunk
    (saved,) = tmp_path.iterdir()
    assert program("check", saved).returncode == 1
    assert (
        program("golden", "add", saved, "--known-bad", "--name", "short-mean", "--dir", tmp_path / "golden").returncode
        == 0
    )
    assert program("golden", "verify", "--dir", tmp_path / "golden").returncode == 0
    assert ro.replay(norm, fused, saved, device="cpu").ok


def test_strides_stray_reads_and_parameters_are_hunted(norm):
    def assumes_dense(call):
        return layer_norm(call.x.as_strided(call.x.shape, (call.x.shape[1], 1)), call.weight, call.bias, call.eps)

    assert "x.layout" in ro.run(norm, assumes_dense, device="cpu", failure_limit=1).failures[0].shrunk
    ignores_eps = ro.run(norm, lambda call: layer_norm(call.x, call.weight, call.bias), device="cpu", failure_limit=1)
    assert "eps=0.01" in ignores_eps.failures[0].shrunk


def test_bounds_ranges_indices_and_derived_extents():
    def lookup(table, ids, temperature, top=2, activation="silu", bias=None):
        gate, up = table[ids].chunk(2, -1)
        hidden = getattr(F, activation)(gate) * up * temperature.log().to(up.dtype)
        return torch.cat([hidden, hidden[:, :1]], -1), hidden.topk(top).indices

    op = ro.op(
        lookup,
        table="vocabulary 2*width",
        ids=ro.Operand("tokens", index="vocabulary"),
        temperature=ro.Operand("tokens 1", dtypes=torch.float32, range=(2, 3)),
        activation=["silu", "gelu"],
        width=range(8, 65, 8),
        tokens=ro.Axis(max=40),
        dtypes=[torch.bfloat16],
    )

    def kernel(call):
        assert call.table.shape[1] % 16 == 0 and len(call.ids) <= 40 and call.table.dtype == torch.bfloat16
        assert 2 <= call.temperature.min() <= call.temperature.max() <= 3 and call.bias is None
        return lookup(call.table, call.ids, call.temperature, call.top, call.activation)

    assert ro.assert_correct(op, kernel, device="cpu", cases=20, far_offsets=False).counts["pass"] >= 15


def test_in_place_operands_and_a_worker_that_is_no_fork():
    def write(cache, rows, slots):
        cache[slots] = rows * 2

    op = ro.op(
        write, cache="slots width", rows="tokens width", slots=ro.Operand("tokens", index="slots", distinct=True)
    )
    stop = threading.Event()
    threading.Thread(target=stop.wait).start()
    try:
        ro.assert_correct(op, lambda call: write(call.cache, call.rows, call.slots), device="cpu", cases=20, workers=1)
    finally:
        stop.set()
    assert ro.run(
        op, lambda call: write(call.cache, call.rows, call.slots.flip(0)), device="cpu", shrink=False
    ).failures


def test_two_functions_of_one_name_and_a_name_of_the_catalogue():
    twice, thrice = (ro.op(lambda x, factor=factor: x * factor, x="n") for factor in (2, 3))
    for op, is_ok in ((twice, True), (thrice, False)):
        assert ro.run(op, lambda call: call.x * 2, device="cpu", cases=5, shrink=False).ok == is_ok

    def l2norm(x):
        return x / 2

    assert ro.op(l2norm, x="n") == "my_l2norm"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": "rows hidden"}, "argument weight a shape"),
        ({"x": "rows hidden", "weight": "hidden", "bias": "hidden", "hiden": 4}, "hiden is neither"),
        ({"x": "rows hidden", "weight": "other", "bias": "hidden"}, "That was with"),
        ({"x": "rows hidden**2", "weight": "hidden", "bias": "hidden"}, "is no axis"),
        ({"x": "seed hidden", "weight": "hidden", "bias": "hidden"}, "seed is already a setting"),
        ({"x": "rows hidden", "weight": "hidden", "bias": "hidden", "rows": ro.Axis(3, 7, 8)}, "no size of rows"),
    ],
)
def test_a_bad_declaration_names_its_cause(arguments, message):
    with pytest.raises(ro.InputError, match=message):
        ro.op(layer_norm, **arguments)


def test_a_capture_carries_its_graph(tmp_path):
    (tmp_path / "server.py").write_text(
        textwrap.dedent("""
        import torch
        from radiance_oracle import capture, mark

        table = torch.randn(64).bfloat16()

        def gate(x, residual, scale=1.0):
            residual += x
            return residual.sigmoid() * table * scale

        @capture(gate)
        def kernel(hidden, residual, scale, out, fault):
            out.copy_(gate(hidden, residual, scale * fault))

        with torch.inference_mode():
            for layer in range(4):
                mark(step=0, layer=layer)
                x = torch.randn(8, 64).bfloat16()
                kernel(x, x.flip(0), 0.3, torch.empty_like(x), 1.02 if layer == 2 else 1)
        """)
    )
    command = [sys.executable, "-m", "radiance_oracle", "capture", "-o", tmp_path / "calls", "--", sys.executable]
    subprocess.run([*command, tmp_path / "server.py"], check=True)
    checked = program("check", tmp_path / "calls")
    assert "First bad call: step 0, layer 2, rank 0, gate" in checked.stdout
    assert "3 passed, 1 failed" in checked.stdout
    assert program("compare", tmp_path / "calls", tmp_path / "calls").returncode == 0


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: ro.op(layer_norm, x=(4, 8), weight=(8,), bias=(8,)), "its shape as a string"),
        (lambda: ro.assert_close(torch.ones(2), lambda x: x, torch.ones(2), rtol=0.1), "leave out rtol"),
        (lambda: ro.assert_correct("l2norm", lambda call: call.x, atol=0.1), "leave out atol"),
        (lambda: ro.assert_correct("l2norm", lambda x, eps: x), "must take one argument"),
        (lambda: ro.assert_correct("l2norm", lambda call: None, cases=1), "neither wrote nor returned it"),
    ],
)
def test_a_newcomers_mistake_is_named(mistake, words):
    with pytest.raises((ro.InputError, TypeError, AssertionError), match=words):
        mistake()
