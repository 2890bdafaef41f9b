"""A folder of fixtures, replayed on Python kernels."""

import json
import os
from pathlib import Path

import plain_kernels as plain
import pytest

import radiance_oracle as ro


@pytest.fixture
def folder():
    os.mkdir("fixtures")
    ro.record("l2norm", plain.l2norm, "l2norm rows=3 channels=8 dtype=f32", "fixtures/norm.h5", device="cpu")
    ro.record("gdn_gating", plain.gating, "gdn_gating", "fixtures/gates.h5", device="cpu")
    return "fixtures"


def serving(dtype):
    return ro.kernel("l2norm", dtype=dtype)(plain.l2norm)


@pytest.mark.usefixtures("_either_way")
def test_each_fixture_goes_to_the_kernels_that_take_it(folder):
    with pytest.warns(ro.NotCheckedWarning, match=r"took no file: l2norm\.3"):
        report = ro.assert_fixtures(folder, plain.gating, serving("f32"), serving("bf16"), device="cpu")
    assert [(result.kernel, result.status) for result in report.results] == [("gating", "pass"), ("l2norm", "pass")]


def test_a_wrong_kernel_fails_on_a_right_recording(folder):
    doubled = ro.kernel("l2norm")(lambda call: 2 * plain.l2norm(call))
    with pytest.raises(AssertionError, match=r"(?s)the kernel is wrong.*norm\.h5"):
        ro.assert_fixtures(folder, plain.gating, doubled, device="cpu")


def test_what_was_not_replayed_is_not_green(folder):
    os.mkdir("empty")
    for path, kernels, cause in [
        (folder, [plain.l2norm], "no selected kernel is for gdn_gating"),
        (folder, [plain.gating, serving("f16")], "l2norm declined: it serves only dtype=f16"),
        ("empty", [plain.gating, plain.l2norm], "nothing was shown"),
    ]:
        with pytest.raises(AssertionError, match=cause):
            ro.assert_fixtures(path, *kernels, device="cpu")
    with pytest.raises((AssertionError, ro.InputError), match="absent"):
        ro.assert_fixtures("absent", plain.l2norm, device="cpu")
    for kernels, cause in [([], "no kernel was given"), ([print], "no declared kernel")]:
        with pytest.raises(ro.InputError, match=cause):
            ro.assert_fixtures(folder, *kernels)


def test_the_command_replays_a_module(folder, python):
    line = ["-m", "radiance_oracle", "replay", Path(plain.__file__), folder, "--device", "cpu", "--every-file"]
    finished = python(*line, "--op", "l2norm", "--json", "-")
    assert finished.returncode == 3
    assert [result["status"] for result in json.loads(finished.stdout)["results"]] == ["inconclusive", "pass"]
