"""`ro.compare`."""

import pytest
import torch
from safetensors.torch import save_file

import radiance_oracle as ro


def test_tensors_arrays_and_groups_of_them():
    a = torch.randn(40, 8, generator=torch.Generator().manual_seed(0)).bfloat16().T
    b = a.clone()
    assert ro.compare(a[None], b.float().numpy())
    assert ro.compare(a.flip(0), b.float().numpy()[::-1])
    b.view(torch.int16)[3, 7] += 1
    report = ro.compare({"x": a, "y": a}, {"x": a, "y": b})
    assert report.exit_code == 1
    assert "y: 1 of 320 elements differ" in str(report)
    assert ".......#" in str(report)
    assert "<svg" in report.to_html()
    assert ro.compare((a, a.float()), (b, b.float()), max_ulp=1)
    assert not ro.compare((a, a), (a,))
    assert ro.compare(a[:0], b[:0]).exit_code == 3


def test_paths_and_bad_usage(tmp_path):
    for name, value in (("a", 1.0), ("b", 1.0 + 2**-23)):
        save_file({"x": torch.tensor([value])}, tmp_path / name)
    assert not ro.compare(tmp_path / "a", tmp_path / "b")
    assert ro.compare(tmp_path / "a", str(tmp_path / "b"), max_ulp=1)
    with pytest.raises(TypeError, match="not a str"):
        ro.compare("a", torch.ones(1))
    with pytest.raises(ro.InputError, match="negative"):
        ro.compare(torch.ones(1), torch.ones(1), max_ulp=-1)
