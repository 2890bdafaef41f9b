"""A kernel runs once, in a worker, whatever it is made of."""

import ast
import os
import queue
import re
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import plain_kernels as plain
import pytest
import torch
from test_isolation import peek, run, span_bytes

import radiance_oracle as ro

either_way = pytest.mark.usefixtures("_either_way")


def overreads(call):
    peek(call.x.data_ptr() + span_bytes(call.x) + 16)
    return plain.l2norm(call)


@pytest.fixture
def _idle_thread():
    done = threading.Event()
    threading.Thread(target=done.wait, daemon=True).start()
    yield
    done.set()


@either_way
def test_each_case_is_launched_once_and_never_in_the_caller(capfd):
    def tells(call):
        print(f"{os.getpid()}\n", end="")
        return plain.l2norm(call)

    assert run(tells, cases=16, launch="eager", repeats=1).ok
    ro.record("l2norm", tells, "l2norm", "call.h5", device="cpu")
    assert ro.replay("l2norm", tells, "call.h5", device="cpu").ok
    assert run(tells, case="l2norm", same_bits_as=tells).ok
    processes = capfd.readouterr().out.split()
    assert len(processes) == 20
    assert str(os.getpid()) not in processes


def test_without_workers_a_kernel_keeps_its_side_effects_and_operands():
    kept = []

    def keeps(call):
        kept.append((call.x, call.x.clone()))
        return plain.l2norm(call)

    assert run(keeps, cases=8, launch="eager", repeats=1, workers=0).ok
    assert len(kept) == 8
    assert all(torch.equal(operand, copy) for operand, copy in kept)


@pytest.mark.parametrize("workers", [None, 0])
def test_a_wrong_first_call_fails(workers):
    calls = []

    def tunes(call):
        plain.conv_prefill(call)
        calls.append(call.case)
        if len(calls) == 1:
            plain.conv_prefill(call)

    report = run(
        tunes, "causal_conv1d_prefill", cases=4, failure_limit=1, lengths="2", values="ordinary", workers=workers
    )
    assert report.exit_code == 1
    assert ("what a first call does" in str(report)) == (workers is None)


def test_a_wrong_first_call_fails_in_a_dtype_of_its_own():
    calls = []

    def tunes(call):
        g, beta = plain.gates(call)
        calls.append(call.case)
        return {"g": g, "beta": (beta * (2 if len(calls) == 1 else 1)).to(call.b.dtype)}

    line = "gdn_gating tokens=9 dtype=bf16 beta_dtype=f32"
    assert [result.status for result in run(tunes, "gdn_gating", case=[line, line], shrink=False).results] == [
        "fail",
        "pass",
    ]


def test_a_crash_that_comes_once_is_reported_and_spares_the_caller():
    def dies_once(call):
        with open("launches", "a") as log:
            log.write(".")
        if Path("launches").read_text() == "..":
            os.abort()
        return plain.l2norm(call)

    report = run(dies_once, cases=4, workers=1)
    assert report.counts["crashed"] == 1
    assert "the rerun may pass" in str(report)


def test_a_failure_that_needs_an_earlier_call_names_it():
    widths = []

    def keeps_the_first_width(call):
        widths.append(call.x.shape[1])
        return plain.l2norm(call) * (1 if widths[0] == widths[-1] else 2)

    report = run(keeps_the_first_width, cases=6, workers=1, failure_limit=1, save_to="saved")
    earlier, last = ast.literal_eval(re.search(r"run case=(\[.*\])", str(report))[1])
    assert run(keeps_the_first_width, case=last).ok
    assert run(keeps_the_first_width, case=[earlier, last]).exit_code == 1
    assert ro.check("saved").exit_code == 1


@either_way
@pytest.mark.usefixtures("_idle_thread")
def test_a_kernel_that_holds_locks_meets_guard_pages():
    lock, condition, local = threading.Lock(), threading.Condition(), threading.local()

    def locked(call):
        with lock, condition:
            local.call = call.case
            return overreads(call)

    assert "past the end of x" in str(run(locked, case="l2norm fence=end", shrink=False))
    assert run(locked, case="l2norm").notes == []


PATCHING = """
import importlib.util, pathlib, sys, threading, types
import radiance_oracle as ro
from test_isolation import peek, span_bytes

class Finder:
    def find_spec(self, name, *_):
        return importlib.util.spec_from_file_location(name, "elsewhere/norm.py") if name == "vendor.norm" else None

sys.modules["vendor"] = vendor = types.ModuleType("vendor")
vendor.__path__, vendor.lock, vendor.widen = [], threading.Lock(), lambda x: x.float()
sys.meta_path.insert(0, Finder())

def overreads(call):
    from vendor.norm import norm
    peek(call.x.data_ptr() + span_bytes(call.x) + 16)
    return norm(call)
"""

VENDOR = """
from vendor import lock, widen

def norm(call):
    with lock:
        x = widen(call.x)
    return (x * (x.square().sum(-1, keepdim=True) + call.eps).rsqrt()).to(call.x.dtype)
"""


@either_way
@pytest.mark.usefixtures("_idle_thread")
def test_a_module_may_patch_the_import_system(monkeypatch):
    Path("elsewhere").mkdir()
    Path("elsewhere/norm.py").write_text(VENDOR)
    module = types.ModuleType("patching")
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.setitem(sys.modules, "vendor", None)
    monkeypatch.setitem(sys.modules, "patching", module)
    exec(PATCHING, vars(module))
    report = run(module.overreads, case=["l2norm", "l2norm fence=end"], shrink=False)
    assert ([result.status for result in report.results], report.notes) == (["pass", "crashed"], [])
    assert "past the end of x" in str(report)


@either_way
def test_workers_see_the_callers_patches_and_settings(monkeypatch):
    def doubled_under_autocast(call):
        return plain.l2norm(call) * (2 if torch.is_autocast_enabled("cpu") else 1)

    with torch.autocast("cpu"):
        assert run(doubled_under_autocast, case="l2norm", shrink=False).exit_code == 1
    monkeypatch.setattr(plain, "normalized", lambda call: 2 * call.x.float())
    assert run(lambda call: plain.gated_rmsnorm(call), "gated_rmsnorm", cases=3, shrink=False).exit_code == 1


@either_way
def test_workers_see_what_was_changed_in_a_package(monkeypatch):
    Path("tuned").mkdir()
    Path("tuned/__init__.py").write_text("GAIN = 1\ndef finish(x):\n    return x\n")
    Path("loose.py").write_text("import queue\nlog = queue.SimpleQueue()\ngain = 1\n")
    monkeypatch.syspath_prepend(Path.cwd())
    import loose
    import tuned

    def scaled(call):
        loose.log.put(call.case)
        return tuned.finish(plain.l2norm(call) * tuned.GAIN * loose.gain)

    try:
        assert run(scaled, case="l2norm").ok
        for module, name, value in [(tuned, "GAIN", 2), (tuned, "finish", lambda x: 2 * x), (loose, "gain", 2)]:
            with monkeypatch.context() as patches:
                patches.setattr(module, name, value)
                assert run(scaled, case="l2norm", shrink=False).counts["fail"] == 1
    finally:
        del sys.modules["tuned"], sys.modules["loose"]


def test_a_kernel_may_use_a_pool_of_threads():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        report = run(lambda call: pool.submit(plain.l2norm, call).result(), cases=16, timeout=2)
    assert report.counts["pass"] == 16
    assert "fence=end" not in report.not_covered["<lambda>"]


def test_a_library_that_cannot_be_forked_is_no_fault(monkeypatch):
    monkeypatch.setattr(sys, "pool_started_in", os.getpid(), raising=False)

    def uses_the_pool(call):
        if getattr(sys, "pool_started_in", os.getpid()) != os.getpid():
            os.abort()
        return plain.l2norm(call)

    report = run(uses_the_pool, cases=8)
    assert report.counts["pass"] == 8
    assert "in a fork" in report.notes[0]


@pytest.mark.usefixtures("_sent")
def test_without_a_worker_nothing_is_green_unless_workers_are_off():
    unpicklable = queue.SimpleQueue()

    def homebound(call):
        unpicklable.put(0)
        return plain.l2norm(call)

    report = run(homebound, cases=2)
    assert report.exit_code == 3
    assert "workers=0" in str(report)
    with pytest.raises(ro.NoDevice, match="workers=0"):
        ro.record("l2norm", homebound, "l2norm", "call.h5", device="cpu")
    assert run(homebound, cases=2, workers=0).ok


@either_way
def test_exiting_is_a_crash_and_skipping_takes_effect_in_the_caller():
    assert "SystemExit: 0" in str(run(lambda call: sys.exit(0), cases=1, shrink=False))
    with pytest.raises(pytest.skip.Exception, match="no such card"):
        run(lambda call: pytest.skip("no such card"))


@either_way
def test_a_module_that_pip_put_in_a_folder_is_imported_and_not_copied(tmp_path, monkeypatch):
    (tmp_path / "one_file-1.dist-info").mkdir()
    (tmp_path / "one_file-1.dist-info/RECORD").write_text("one_file.py,,\n")
    (tmp_path / "one_file.py").write_text("MARK = (n for n in [1])\n")
    monkeypatch.syspath_prepend(tmp_path)
    one_file = __import__("one_file")

    def uses_it(call):
        assert one_file.MARK
        return plain.l2norm(call)

    try:
        report = run(uses_it, cases=2)
    finally:
        del sys.modules["one_file"]
    assert report.ok
    assert "fresh import" not in str(report)


@pytest.mark.usefixtures("_sent")
def test_the_module_of_a_traced_op_is_not_imported_again(tmp_path, monkeypatch):
    """It may open a GPU as it is imported, which the process that forks the workers must not."""
    source = "import torch\nopen('imports', 'a').write('once')\ngain = torch.rand(8)\ndef scaled(x): return x * gain\n"
    (tmp_path / "layers_of_mine.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    from layers_of_mine import scaled

    op = ro.op(scaled, x="rows 8", dtypes=torch.float32)
    assert ro.run(op, lambda call: scaled(call.x), device="cpu", cases=4).counts["pass"] == 4
    assert (tmp_path / "imports").read_text() == "once"
