"""Right kernels pass, wrong ones fail, and the report says why."""

import itertools
import json
import os
import signal
import time
import types
from pathlib import Path

import plain_kernels as plain
import pytest
import torch

import radiance_oracle as ro


def run(kernel, function=None, **options):
    return ro.run(kernel.op, function or kernel, **{"device": "cpu", "cases": 30, **options})


def kinds(report):
    return {finding["kind"] for result in report.failures for finding in result.details["findings"]}


def drops_last_row(call):
    call.out[:-1] = plain.l2norm(call)[:-1]


@pytest.mark.parametrize("kernel", plain.ALL, ids=lambda kernel: kernel.name)
def test_a_plain_torch_function_passes(kernel):
    report = ro.assert_correct(kernel.op, kernel, device="cpu", cases=30)
    assert report.counts["pass"] >= 25


def test_a_failure_is_shrunk_and_its_line_reruns():
    def wrong_when_wide(call):
        return plain.l2norm(call) * (1.02 if call.x.shape[1] > 40 else 1)

    report = run(plain.l2norm, wrong_when_wide)
    assert (report.ok, bool(report), report.exit_code) == (False, False, 1)
    shrunk = report.failures[0].shrunk
    assert "channels=41" in shrunk.split()
    assert shrunk in str(report)
    assert not run(plain.l2norm, wrong_when_wide, case=shrunk).ok
    assert run(plain.l2norm, case=shrunk).ok


def test_a_write_past_the_end_lands_in_a_guard():
    def overruns(call):
        call.out.copy_(plain.l2norm(call))
        call.out[-1].as_strided([call.out.shape[1] + 1], [1])[-1] = 0

    assert kinds(run(plain.l2norm, overruns, fence="none")) == {"guard"}


def test_a_changed_input_fails():
    def clears_its_input(call):
        call.out.copy_(plain.l2norm(call))
        call.x.zero_()

    assert kinds(run(plain.l2norm, clears_its_input)) == {"input"}


def test_ignoring_strides_fails_unless_cases_are_dense():
    def assumes_dense(call):
        x = call.x.as_strided(call.x.shape, [call.x.shape[1], 1]).float()
        return (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + call.eps)).to(call.x.dtype)

    assert "x.layout" in run(plain.l2norm, assumes_dense).failures[0].shrunk
    assert run(plain.l2norm, assumes_dense, x_layout="dense").ok


def test_an_exception_fails_the_case_with_its_traceback():
    def raises(call):
        raise KeyError("no such tile")

    report = run(plain.l2norm, raises)
    assert report.counts["crashed"] == 3
    assert "in raises" in str(report)
    assert "KeyError: 'no such tile'" in str(report)
    assert "binding.py" not in str(report)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda call: plain.l2norm(call).double(), "returned out as torch.float64"),
        (lambda call: plain.l2norm(call)[None], "of shape [1, "),
        (lambda call: {"result": plain.l2norm(call)}, "returned 'result', but l2norm writes out"),
        (lambda call: {"out": 1.0}, "returned float for out"),
        (lambda call: (plain.l2norm(call), None), "returned a tuple"),
        (lambda call: setattr(call, "out", plain.l2norm(call)), "use call.out.copy_()"),
        (lambda call: call.epsilon, "it has x, out, eps"),
    ],
)
def test_a_malformed_result_is_named(function, message):
    report = run(plain.l2norm, function, shrink=False)
    assert report.exit_code == 1
    assert message in str(report)


def test_results_may_alias_operands():
    def in_place_then_returned(call):
        call.out.copy_(plain.l2norm(call) / 1)
        call.out *= 1
        return {"out": call.out[:]}

    assert run(plain.l2norm, in_place_then_returned).ok


def test_declining_is_no_pass():
    def declines(call):
        raise ro.Decline("128 channels only")

    report = run(plain.l2norm, declines, cases=5)
    assert (report.exit_code, report.counts["declined"]) == (3, 5)
    with pytest.raises(AssertionError, match="128 channels only"):
        ro.assert_correct("l2norm", declines, device="cpu", cases=2)


def test_assert_correct_saves_the_shrunk_case():
    with pytest.raises(AssertionError, match="shrunk: l2norm") as raised:
        ro.assert_correct("l2norm", drops_last_row, device="cpu")
    (path,) = Path("radiance-failures").iterdir()
    assert str(path) in str(raised.value)
    assert ro.check(path).exit_code == 1
    assert not ro.replay("l2norm", drops_last_row, path, device="cpu").ok
    assert ro.replay("l2norm", plain.l2norm, path.parent, device="cpu").ok


def test_a_case_that_raises_is_saved_for_replay():
    run(plain.l2norm, lambda call: 1 / 0, save_to="saved")
    assert ro.replay("l2norm", plain.l2norm, "saved", device="cpu").ok


def test_a_folder_that_cannot_be_written_does_not_hide_the_failure():
    Path("taken").touch()
    with pytest.raises(AssertionError, match="could not be saved"):
        ro.assert_correct("l2norm", drops_last_row, device="cpu", save_to="taken")


def test_a_recording_is_checked():
    ro.record("l2norm", plain.l2norm, "l2norm rows=5 channels=64", "-good.h5", device="cpu", layer=3)
    (result,) = ro.check("-good.h5").results
    assert (result.status, result.case, result.details["meta"]["layer"]) == ("pass", "-good.h5", "3")
    assert ro.check("absent.h5").exit_code == 2


def test_a_recording_overwrites_nothing():
    Path("weights.safetensors").write_bytes(b"precious")
    Path("link.h5").symlink_to("absent.h5")
    for path in ("weights.safetensors", "link.h5"):
        with pytest.raises(ro.InputError, match=path):
            ro.record("l2norm", lambda call: Path("ran").touch(), "l2norm", path, device="cpu")
    assert sorted(os.listdir()) == ["link.h5", "weights.safetensors"]
    assert Path("weights.safetensors").read_bytes() == b"precious"


def test_two_failing_lambdas_do_not_share_a_file():
    for function in (lambda call: plain.l2norm(call) * 2, lambda call: plain.l2norm(call) * 3):
        run(plain.l2norm, function, case="l2norm", save_to="saved")
    assert ro.check("saved").counts["fail"] == 2


def test_replay_honours_the_recipe_of_a_fixture():
    def truncates(call):
        x = call.x.float()
        exact = x * torch.rsqrt(x.square().sum(-1, keepdim=True) + call.eps)
        return (exact.view(torch.int32) & -65536).view(torch.float32).to(call.x.dtype)

    line = "l2norm rows=20 channels=64 dtype=bf16 values=ordinary"
    ro.record("l2norm", truncates, line, "free.h5", device="cpu")
    ro.record("l2norm", truncates, line, "fixture.h5", device="cpu", **{"fixture.recipe": "truncate"})
    assert not ro.replay("l2norm", truncates, "free.h5", device="cpu").ok
    assert ro.replay("l2norm", truncates, "fixture.h5", device="cpu").ok
    assert ro.replay("l2norm", plain.l2norm, "fixture.h5", device="cpu").ok


def test_replay_names_what_it_passes_over():
    Path("calls").mkdir()
    Path("calls/dump.npy").touch()
    ro.record("l2norm", plain.l2norm, "l2norm", "calls/norm.h5", device="cpu")
    with pytest.warns(ro.NotCheckedWarning, match=r"dump\.npy"):
        ro.replay("l2norm", plain.l2norm, "calls", device="cpu")


def test_what_was_not_checked_reaches_the_warnings():
    def bf16_only(call):
        if call.x.dtype != torch.bfloat16:
            raise ro.Decline("bf16 only")
        return plain.l2norm(call)

    with pytest.warns(ro.NotCheckedWarning) as caught:
        report = ro.assert_correct("l2norm", bf16_only, device="cpu", cases=20, dtype=["bf16", "f16", "f32", "f32"])
    assert report.counts["pass"] > 15
    assert "further cases were drawn" in str(caught[0].message)
    assert "dtype=f16" in str(caught[1].message).partition("not covered")[2]
    assert "declined: bf16 only" in str(caught[2].message)


def test_same_bits():
    def divides(call):
        x = call.x.float()
        return (x / (x.square().sum(-1, keepdim=True) + call.eps).sqrt()).to(call.x.dtype)

    assert ro.assert_same_bits("l2norm", plain.l2norm, lambda call: plain.l2norm(call), device="cpu", cases=20).ok
    assert run(plain.l2norm, divides).ok
    with pytest.raises(AssertionError, match="nearer the truth"):
        ro.assert_same_bits("l2norm", plain.l2norm, divides, device="cpu")
    assert len(list(Path("radiance-failures").iterdir())) == 2


def test_a_claimed_law_is_tested():
    def depends_on_the_batch(call):
        x = call.x.double() if len(call.x) > 1 else call.x.float()
        return (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + call.eps)).to(call.x.dtype)

    assert run(plain.l2norm, depends_on_the_batch, dtype="f32").ok
    assert kinds(run(plain.l2norm, depends_on_the_batch, dtype="f32", laws=["batch"])) == {"law"}


def test_the_same_seed_gives_the_same_cases_and_shards_split_them():
    def lines(**options):
        return [result.case for result in run(plain.l2norm, cases=9, **options).results]

    assert lines(seed=4) == lines(seed=4) != lines(seed=5)
    assert lines(shard=(2, 3)) == lines()[1::3]


@pytest.mark.usefixtures("_either_way")
@pytest.mark.parametrize("workers", [None, 0])
def test_ctrl_c_stops_a_run(workers):
    caller = os.getpid()

    def interrupted(call):
        os.kill(caller, signal.SIGINT)
        time.sleep(1000)

    # A background job starts with SIGINT ignored.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            run(plain.l2norm, interrupted, cases=1, workers=workers)
    finally:
        signal.signal(signal.SIGINT, inherited)


def test_a_long_run_shows_progress(monkeypatch, capsys):
    monkeypatch.setattr("radiance_oracle.progress.time", types.SimpleNamespace(monotonic=lambda: 0))
    run(plain.l2norm, cases=2)
    assert capsys.readouterr().err == ""
    clock = itertools.count(step=3)
    monkeypatch.setattr("radiance_oracle.progress.time", types.SimpleNamespace(monotonic=lambda: next(clock)))
    run(plain.l2norm, cases=2)
    assert "l2norm: 0 of 2 cases, 0 failed, 3 s so far" in capsys.readouterr().err
    show = ro.progress.shown(True, "job")
    show("a quarter", 0.25)
    show("too soon for a log", 0.5)
    assert capsys.readouterr().err == "job: a quarter, about 9 s left\n"


def test_reports_render():
    report = run(plain.l2norm, drops_last_row)
    assert json.loads(report.to_json())["counts"] == report.counts
    assert "<failure" in report.to_junit()
    assert "drops_last_row" in report.to_html()
