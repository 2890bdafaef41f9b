"""What a capture keeps of weights, pools and caches."""

import json
import os
import shutil
import sys

import pytest
import torch
from capture_support import HOOK, calls, capture_program, radiance_diff
from safetensors.torch import load_file

# The package stands alone, as in a container.
sys.path.append(str(HOOK.parent))
from capture import checksum
from capture.plan import Plan
from capture.snapshot import Snapshot
from capture.weights import Weights

sys.path.pop()

ALONE = {**os.environ, "OMP_NUM_THREADS": "1"}


class Recording:
    def __init__(self, folder):
        self.folder, self.weights, self.count = folder, Weights(folder, lambda size: None), 0

    def add(self, op, inputs, kernel, **fields):
        snapshot = Snapshot(Plan(op, inputs, lambda result: result, **fields), self.weights)
        path = self.folder / f"call{self.count}.safetensors"
        path.write_bytes(snapshot.complete(kernel(), {"step": self.count}))
        self.count += 1
        return path

    def linear(self, weight):
        x = torch.randn(2, weight.shape[1]).to(weight.dtype)
        return self.add("skinny_gemm", {"x": x, "weight": weight}, lambda: {"out": x @ weight.T})

    def stored(self):
        return sorted((self.folder / "weights").iterdir())


@pytest.fixture
def recording(tmp_path):
    torch.manual_seed(0)
    (tmp_path / "calls").mkdir()
    return Recording(tmp_path / "calls")


def assert_exit(code, *words, says=""):
    outcome = radiance_diff(*words)
    assert (outcome.returncode, says in outcome.stdout + outcome.stderr) == (code, True), outcome
    return outcome.stdout


def test_a_weight_is_stored_once_in_any_layout(recording):
    weight = torch.randn(256, 192).bfloat16()
    for same in (weight, weight, weight.clone(), weight.T.contiguous().T, weight.repeat(1, 2)[:, :192]):
        assert recording.linear(same).stat().st_size < 4000
    assert [(path.stat().st_size, path.stat().st_mode & 0o777) for path in recording.stored()] == [(98304, 0o600)]
    assert "note" not in assert_exit(0, "check", recording.folder, says="5 passed")
    assert_exit(0, "check", *recording.folder.iterdir())


def test_a_weight_that_changes_in_place_is_stored_anew(recording):
    weight = torch.randn(256, 192)
    values = weight.numpy()
    recording.linear(weight)
    values[200, 17] += 1
    recording.linear(weight)
    values[[3, 4]] = values[[4, 3]]
    recording.linear(weight)
    values[:, 1::2] *= -1
    recording.linear(weight)
    assert len(recording.stored()) == 4
    assert_exit(0, "check", recording.folder, says="4 passed")


def test_an_activation_stays_in_its_capture_unless_it_keeps_coming(recording):
    x = torch.randn(256, 128)
    paths = [recording.add("l2norm", {"x": x}, lambda: {"out": x / x.norm(dim=1, keepdim=True)}) for _ in range(6)]
    assert ["inputs/x" in load_file(path) for path in paths] == [True] * 5 + [False]
    assert_exit(0, "compare", paths[0], paths[5])
    assert_exit(0, "compare", f"{paths[0]}:inputs/x", f"{paths[5]}:inputs/x")


def test_a_missing_or_altered_weight_is_exit_2_and_a_fixture_needs_none(recording, tmp_path):
    call = recording.linear(torch.randn(256, 192).bfloat16())
    assert_exit(0, "golden", "add", call, "--name", "kept", "--dir", tmp_path / "fixtures")
    (tmp_path / "link.safetensors").symlink_to(call)
    assert_exit(0, "check", tmp_path / "link.safetensors")
    (path,) = recording.stored()
    content = bytearray(path.read_bytes())
    content[5000] ^= 1
    for altered in (content, content[:-2]):
        path.write_bytes(altered)
        assert_exit(2, "check", recording.folder, says=f"inputs/weight is stored in {path}: it was altered")
    shutil.rmtree(path.parent)
    assert_exit(2, "check", recording.folder, says=f"{path}: there is no such file")
    assert_exit(0, "golden", "verify", "--dir", tmp_path / "fixtures")

    call.write_bytes(call.read_bytes().replace(path.stem.encode(), b"../" + path.stem[3:].encode()))
    assert_exit(2, "check", call, says="64 lower-case hexadecimal digits")


POOLS = {
    "dense": lambda: torch.randn(9, 4, 96, 96),
    "transposed": lambda: torch.randn(9, 3, 33).bfloat16().mT,
    "interleaved": lambda: torch.randn(9, 16, 2, 2, 24).half()[:, :, :, 1],
    "unaligned": lambda: torch.randn(1 + 9 * 35).to(torch.float8_e4m3fn)[1:].view(9, 5, 7),
}


@pytest.mark.parametrize("layout", POOLS)
def test_a_checksum_sees_any_element_of_the_other_slots_and_nothing_else(layout, monkeypatch):
    monkeypatch.setattr(checksum, "PIECE_BYTES", 2**12)
    pool = POOLS[layout]()
    bits, before = checksum.as_integers(pool), checksum.of_other_slots(pool, [0, 5])
    for corner in range(2**pool.ndim):
        place = [-(corner >> axis & 1) for axis in range(pool.ndim)]
        bits[tuple(place)] ^= torch.iinfo(bits.dtype).min
        assert (checksum.of_other_slots(pool, [0, 5]) == before) == (place[0] == 0)
        bits[tuple(place)] ^= torch.iinfo(bits.dtype).min
    bits[5] = 1
    if layout == "interleaved":
        pool._base[:, :, :, 0] = 1
    assert checksum.of_other_slots(pool, [0, 5]) == before
    bits[[2, 3]] = bits[[3, 2]]
    assert checksum.of_other_slots(pool, [0, 5]) != before


@pytest.mark.parametrize("is_stray", [False, True])
def test_a_cache_write_keeps_its_pages_and_a_stray_one_fails(recording, is_stray):
    k_cache, v_cache = torch.randn(500, 2, 4, 2, 8).bfloat16().unbind(1)
    k, v = torch.randn(2, 4, 2, 8).bfloat16()
    slot = torch.tensor([1203, -1, 17, 1200])

    def kernel():
        for cache, rows in ((k_cache, k), (v_cache, v)):
            cache[slot[slot >= 0] // 4, slot[slot >= 0] % 4] = rows[slot >= 0]
        v_cache[499, 3, 1, 7] += is_stray
        return {}

    path = recording.add(
        "kv_cache_write", {"k": k, "v": v, "k_cache": k_cache, "v_cache": v_cache, "slot": slot}, kernel
    )
    assert calls(recording.folder)[0]["pools"]["v_cache"]["slots"] == [300, 4]
    assert load_file(path)["inputs/slot"].tolist() == [3, -1, 5, 0]
    assert_exit(int(is_stray), "check", path, says="checksum" * is_stray)


@pytest.mark.parametrize(("window", "pages"), [(0, 5), (3, 3)])
def test_attention_keeps_the_pages_that_it_sees(recording, window, pages):
    k_cache, v_cache = torch.randn(2, 500, 4, 1, 8)
    q, lengths = torch.randn(2, 1, 8), torch.tensor([11, 5], dtype=torch.int32)
    table = torch.tensor([[40, 7, 300, 9, 9, 9], [499, 2, 10**6, -1, 8, 8]], dtype=torch.int32)

    def attend(n):
        seen = slice(lengths[n] - window if window else 0, lengths[n])
        keys, values = (cache[table[n, : (lengths[n] + 3) // 4]].view(-1, 8)[seen] for cache in (k_cache, v_cache))
        return (q[n] @ keys.T / 8**0.5).softmax(-1) @ values

    inputs = {"q": q, "k_cache": k_cache, "v_cache": v_cache, "kv_lengths": lengths, "block_table": table}
    inputs["cu_seqlens"] = torch.arange(3, dtype=torch.int32)
    out = torch.stack([attend(0), attend(1)])
    path = recording.add("paged_attention", inputs, lambda: {"out": out}, params={"window": window})
    assert len(load_file(path)["inputs/k_cache"]) == pages
    assert_exit(0, "check", path)


def test_the_hook_holds_nothing_and_weights_count_towards_the_cap(tmp_path):
    source = f"""
import gc, sys, weakref, torch
sys.path.append({json.dumps(str(HOOK.parent))})
from capture import capture
gc.disable()

@capture("skinny_gemm")
def product(x, weight):
    return x @ weight.T

for _ in range(3):
    x, weight = torch.randn(2, 256), torch.randn(256, 256)
    out = product(x, weight)
    watched = [weakref.ref(each) for each in (x, weight, out)]
    del x, weight, out
    assert not any(each() is not None for each in watched)
"""
    outcome = capture_program(tmp_path, source, "--op", "skinny_gemm", "--max-bytes", "600k", env=ALONE)
    assert outcome.returncode == 0, outcome.stderr
    assert len(calls(tmp_path / "calls")) == len(list((tmp_path / "calls/weights").iterdir())) == 2
    assert_exit(3, "check", tmp_path / "calls", says="--max-bytes")
