"""Python kernels in serving schedules."""

import json
import shlex
from pathlib import Path

import plain_kernels as plain
import pytest

import radiance_oracle as ro
from radiance_oracle.adapters import torch_attention

# It takes a page to grow only, so it keeps the rows of drafts that were rejected.
WRITER = """
import radiance_oracle as ro

written = set()

@ro.kernel("kv_cache_write", cache_dtype="dtype")
def appends(call):
    size = call.k_cache.shape[1]
    for token, slot in enumerate(call.slot.tolist()):
        if slot % size == 0:
            written.difference_update(range(slot, slot + size))
        if slot >= 0 and slot not in written:
            written.add(slot)
            call.k_cache[divmod(slot, size)], call.v_cache[divmod(slot, size)] = call.k[token], call.v[token]
"""


@pytest.mark.usefixtures("_either_way")
def test_right_kernels_share_their_states():
    with pytest.warns(ro.NotCheckedWarning, match="carry no state, and were not run: l2norm"):
        report = ro.assert_scenario(
            plain.prefill, plain.decode, plain.l2norm, device="cpu", cases=2, steps=6, key_size=16, value_size=16
        )
    assert [result.kernel for result in report.results] == ["decode + prefill"] * 2
    assert all(result.case.count("key_size=16 ") == 2 for result in report.results)


def test_attention_alone_gets_its_cache_written():
    assert ro.scenario(torch_attention.flash, device="cpu", cases=3, steps=8, head_size=32, softcap=0, sinks=False).ok


def test_a_failure_shrinks_to_a_schedule_that_runs_again():
    @ro.kernel("gdn_prefill", name="forgets its state")
    def forgets(call):
        if call.initial_state is not None:
            return plain.prefill(ro.Call(call.op, "", {**call._values, "initial_state": None}, 0))
        return plain.prefill(call)

    shrunk = ro.scenario(forgets, device="cpu", cases=2, key_size=8, value_size=8).failures[0].shrunk
    assert [step.split()[0] for step in shrunk.split(";")] == ["kernel", "prefill", "prefill"]
    with pytest.raises(AssertionError, match="went wrong in step 2 of 2"):
        ro.assert_scenario(forgets, device="cpu", case=shrunk, shrink=False)


def test_bad_usage_names_its_cause():
    for kernel, options, cause in [
        (plain.l2norm, {}, "none of the kernels carries state"),
        (plain.decode, {"channels": 4}, "has a setting 'channels'"),
        (plain.decode, {"steps": 1}, "steps must be from 2"),
        (plain.decode, {"lengths": 1}, "cannot be set"),
        (plain.decode, {"where": "nonsense<4"}, "no axis"),
        (plain.decode, {"case": "kernel other gdn_decode; prefill a=1"}, "no kernel 'other'"),
    ]:
        with pytest.raises(ro.InputError, match=cause):
            ro.scenario(kernel, device="cpu", **options)


def test_the_command_finds_what_only_a_rollback_shows(python):
    Path("mine.py").write_text(WRITER)
    flags = ["--device", "cpu", "--set", "page_size=16", "--set", "head_size=8", "--cases", "6", "--no-shrink"]
    finished = python("-m", "radiance_oracle", "scenario", "mine.py", *flags, "--json", "-")
    assert finished.returncode == 1
    failure = next(result for result in json.loads(finished.stdout)["results"] if result["status"] == "fail")
    assert "verify" in failure["case"]
    assert python(*shlex.split(failure["rerun"])[1:], "--no-shrink").returncode == 1
