from pathlib import Path

import pytest
import torch

import radiance_oracle as ro

PLUGINS = Path(__file__).parents[2] / "build/tests/tools/plugin"
pytestmark = pytest.mark.skipif(not PLUGINS.exists(), reason="tools/test.sh builds the plug-ins")


def right(call):
    return (torch.nn.functional.silu(call.gate.float()) * call.up.float()).to(call.out.dtype)


@pytest.mark.usefixtures("_either_way")
def test_an_op_of_a_plugin_judges_python_kernels_and_their_captures():
    assert ro.load_ops(PLUGINS / "only_ops.so") == ["swiglu"]
    ro.assert_correct("swiglu", right, device="cpu", cases=10)
    wrong = ro.run("swiglu", lambda call: right(call) * 1.02, device="cpu", cases=10, save_to="failures")
    assert wrong.exit_code == 1
    assert ro.check("failures").exit_code == 1
    with pytest.raises(ro.InputError, match="rows"):
        ro.run("swiglu", right, device="cpu", case="swiglu rows=many")


@pytest.mark.parametrize(("name", "cause"), [("l2norm.so", "it has no ops"), ("absent.so", "no such file")])
def test_a_plugin_without_ops_is_refused(name, cause):
    with pytest.raises(ro.InputError, match=f"{name}: .*{cause}"):
        ro.load_ops(PLUGINS / name)
