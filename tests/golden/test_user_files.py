"""Files as h5py, NumPy, torch and safetensors write them, judged by the built program under a 4 GB memory cap."""

import json
import os
import re
import resource
import struct
import subprocess
import zipfile
import zlib
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

ROOT = Path(__file__).parents[2]
PROGRAM = os.environ.get("RADIANCE_DIFF", ROOT / "build/bin/radiance-diff")
FIXTURES = ROOT / "golden/data"
CONV = FIXTURES / "causal_conv1d_prefill.vllm.h5"
GEMV = FIXTURES / "nvfp4_gemv.cublas.h5"


def run(*words):
    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30))

    done = subprocess.run([PROGRAM, *map(str, words)], capture_output=True, timeout=60, preexec_fn=cap, check=False)
    return done.returncode, (done.stdout + done.stderr).decode(errors="replace")


def load(path):
    with h5py.File(path) as file:
        keys = [f"{group}/{name}" for group in ("inputs", "outputs") for name in file[group]]
        tensors = {key: (file[key][()], file[key].attrs["dtype"]) for key in keys}
        return file.attrs["op"], dict(file["params"].attrs), tensors


def respell(path, source=CONV, tensor=lambda *same: same, text=str, file_options=None, **dataset_options):
    op, params, tensors = load(source)
    with h5py.File(path, "w", **(file_options or {})) as file:
        file.attrs["op"] = text(op)
        file.create_group("params").attrs.update({k: text(v) if isinstance(v, str) else v for k, v in params.items()})
        for key, stored in tensors.items():
            array, dtype = tensor(*stored)
            dataset = file.create_dataset(key, data=array, **dataset_options)
            if dtype:
                dataset.attrs["dtype"] = text(dtype)
    return path


def only(wanted, change):
    return lambda array, dtype: change(array) if dtype == wanted else (array, dtype)


def widened(bits):
    return (bits.astype("u4") << 16).view("f4")


def assert_same_call(path, source=CONV):
    """The verdict, and how much of the allowed error was used, are those of the clean file."""
    verdicts = []
    for capture in (path, source):
        code, output = run("check", capture)
        assert code == 0, output
        verdicts.append(re.search(r"recipe .*margin \d+%", output)[0])
    assert verdicts[0] == verdicts[1]


SPELLINGS = {
    "torch names": {"tensor": only("bf16", lambda a: (a, "torch.bfloat16"))},
    "safetensors names": {"tensor": lambda a, dtype: (a, dtype.upper())},
    "bf16 as int16": {"tensor": only("bf16", lambda a: (a.view("i2"), "bfloat16"))},
    "bf16 as opaque": {"tensor": only("bf16", lambda a: (a.view("V2"), "bf16"))},
    "bf16 as bare opaque": {"tensor": only("bf16", lambda a: (a.view("V2"), None))},
    "bf16 as f32": {"tensor": only("bf16", lambda a: (widened(a), "bf16"))},
    "bf16 as big-endian f64": {"tensor": only("bf16", lambda a: (widened(a).astype(">f8"), "bf16"))},
    "booleans": {"tensor": only("bool", lambda a: (a.astype(bool), None))},
    "booleans as int64": {"tensor": only("bool", lambda a: (a.astype("i8"), "bool"))},
    "int64 under i32": {"tensor": only("i32", lambda a: (a.astype("i8"), "i32"))},
    **{f"{t} indices": {"tensor": only("i32", lambda a, t=t: (a.astype(t), None))} for t in ("i2", "u2", "u4", ">u8")},
    "named indices": {"tensor": only("i32", lambda a: (a.astype("i2"), "torch.int16"))},
    "big-endian": {"tensor": lambda a, dtype: (a.astype(a.dtype.newbyteorder(">")), dtype)},
    "batch axis": {"tensor": lambda a, dtype: (a[None], dtype)},
    "fixed strings": {"text": np.bytes_},
    "padded strings": {"text": lambda s: np.array(s, "S40")},
    "bytes": {"text": str.encode},
    "lists of one string": {"text": lambda s: [s]},
    "gzip": {"compression": "gzip", "shuffle": True, "fletcher32": True},
    "chunks": {"chunks": True},
    "user block": {"file_options": {"userblock_size": 1024}},
    "creation order": {"file_options": {"track_order": True}},
    "HDF5 1.10": {"file_options": {"libver": "v110"}, "compression": "gzip"},
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spelling(tmp_path, spelling):
    assert_same_call(respell(tmp_path / "call.h5", **SPELLINGS[spelling]))


def test_codes_as_bare_bytes(tmp_path):
    assert_same_call(respell(tmp_path / "call.h5", GEMV, lambda array, _: (array, None)), GEMV)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("activation", True),
        ("null_slot", 0.0),
        ("null_slot", "0"),
        ("null_slot", h5py.Empty("f")),
        ("pad_rows", "None"),
    ],
)
def test_parameter_spelling(tmp_path, name, value):
    with h5py.File(respell(tmp_path / "call.h5"), "a") as file:
        file["params"].attrs[name] = value
        file.create_group("meta").attrs["odd"] = np.zeros(2, "c8")
        file["notes"] = ["not", "a", "tensor"]
    assert_same_call(tmp_path / "call.h5")


def test_a_parameter_saved_as_a_dataset_counts(tmp_path):
    with h5py.File(respell(tmp_path / "call.h5"), "a") as file:
        file["params/activation"] = "none"
    assert run("check", tmp_path / "call.h5")[0] == 1


def torch_tensors(tensors):
    views = {
        "bf16": torch.bfloat16,
        "bool": torch.bool,
        "e4m3fn": torch.float8_e4m3fn,
        "e2m1x2": torch.float4_e2m1fn_x2,
    }
    plain = {key: (torch.from_numpy(array), dtype) for key, (array, dtype) in tensors.items()}
    return {key: tensor.view(views.get(dtype, tensor.dtype)) for key, (tensor, dtype) in plain.items()}


@pytest.mark.parametrize("source", [CONV, GEMV], ids=lambda path: path.stem)
def test_safetensors_from_torch(tmp_path, source):
    op, params, tensors = load(source)
    metadata = {"op": op, "params": json.dumps(params, default=int), "meta": json.dumps({"shape": {"a": [1, None]}})}
    save_file(torch_tensors(tensors), tmp_path / "call.safetensors", metadata)
    assert_same_call(tmp_path / "call.safetensors", source)


def pack(tensors, spec, out):
    op, params, _ = load(CONV)
    words = [w for key in tensors for w in ("--" + key.split("s/")[0], f"{key.split('/')[1]}={spec(key)}")]
    return run("pack", "--op", op, *words, *(f"--param={k}={v}" for k, v in params.items()), "-o", out)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_pack_from_npz_to_safetensors(tmp_path, save, monkeypatch):
    tensors = load(CONV)[2]
    # Makes zipfile write the records that it otherwise keeps for archives over 2 GB.
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 100)
    save(tmp_path / "all.npz", **{key: np.asfortranarray(array) for key, (array, _) in tensors.items()})
    packed = tmp_path / "call.safetensors"
    code, output = pack(tensors, lambda key: f"{tmp_path}/all.npz:{key}:{tensors[key][1]}", packed)
    assert code == 0, output
    with safe_open(packed, "pt") as file:
        for key, tensor in torch_tensors(tensors).items():
            assert file.get_tensor(key).view(torch.uint8).equal(tensor.view(torch.uint8))
    assert_same_call(packed)


def assert_refused(path, cause):
    code, output = run("check", path, CONV)
    assert (code, cause in output, "1 passed" in output, path.name in output) == (2, True, True, True), output


def replace_x(path, make):
    with h5py.File(respell(path), "a") as file:
        del file["inputs/x"]
        make(file)
    return path


def chunk_bomb(file):
    packer = zlib.compressobj(1)
    stream = b"".join(packer.compress(bytes(1 << 24)) for _ in range(64)) + packer.flush()
    dataset = file.create_dataset("inputs/x", (4, 4), "f4", chunks=(4, 4), compression="gzip")
    dataset.id.write_direct_chunk((0, 0), stream)


def honest_bomb(file):
    dataset = file.create_dataset("inputs/x", (1024, 1 << 20), "f4", chunks=(1, 1 << 20), compression="gzip")
    stream = zlib.compress(bytes(4 << 20))
    for row in range(1024):
        dataset.id.write_direct_chunk((row, 0), stream)


def short_chunk(file):
    dataset = file.create_dataset("inputs/x", (4, 4), "f4", chunks=(4, 4), compression="gzip")
    dataset.id.write_direct_chunk((0, 0), b"not deflate")


def assign(value):
    return lambda file: file.__setitem__("inputs/x", value)


def create(*arguments, **options):
    return lambda file: file.create_dataset("inputs/x", *arguments, **options)


BAD_OPERANDS = {
    "uint16 with no dtype": assign(np.zeros((2, 2), "u2")),
    "does not hold numbers": assign("text"),
    "lzf": create(data=np.zeros((9, 9)), compression="lzf"),
    "the limit is 65536 MiB": create((1 << 31, 1 << 31), "f4", chunks=(1, 64)),
    "far more than a file": create((1 << 14, 1 << 14), "f4"),
    "the limit is 2048 MiB": honest_bomb,
    "memory allocation failed": chunk_bomb,
    "cannot read inputs/x": short_chunk,
    "external link": assign(h5py.ExternalLink(CONV, "inputs/x")),
    "external storage": create((4,), "f4", external=[(CONV, 0, 16)]),
    "virtual": lambda file: file.create_virtual_dataset("inputs/x", h5py.VirtualLayout((4,), "f4")),
    "nest": assign(h5py.SoftLink("/inputs")),
    "cannot open inputs/x": assign(h5py.SoftLink("/nowhere")),
}


@pytest.mark.parametrize("cause", BAD_OPERANDS)
def test_bad_operand(tmp_path, cause):
    assert_refused(replace_x(tmp_path / "call.h5", BAD_OPERANDS[cause]), cause)


def test_newer_hdf5_is_read_or_explained(tmp_path):
    path = respell(tmp_path / "call.h5", file_options={"libver": "latest"}, compression="gzip")
    if run("check", path)[0] != 0:
        assert_refused(path, "libver='latest'")


def test_an_endless_loop_in_hdf5_costs_one_file(tmp_path):
    # A global heap object of index 0 and size 0 never advances the library's scan.
    path = respell(tmp_path / "call.h5")
    contents = bytearray(path.read_bytes())
    first_object = contents.index(b"GCOL") + 16
    contents[first_object : first_object + 16] = bytes(16)
    path.write_bytes(contents)
    assert_refused(path, "HDF5")


def test_pickles_are_never_loaded(tmp_path):
    for is_zip in (True, False):
        torch.save({"x": torch.ones(2)}, tmp_path / "call.pt", _use_new_zipfile_serialization=is_zip)
        assert_refused(tmp_path / "call.pt", "python -m radiance_oracle convert")


@pytest.mark.parametrize(
    ("offset", "value", "cause"), [(16, 0, "checksum"), (24, 200, "does not inflate"), (24, 2**32 - 2, "too large")]
)
def test_an_npz_that_lies(tmp_path, offset, value, cause):
    path = tmp_path / "x.npz"
    np.savez_compressed(path, x=np.zeros((64, 64), "f4"))
    contents = bytearray(path.read_bytes())
    struct.pack_into("<I", contents, contents.index(b"PK\1\2") + offset, value)
    path.write_bytes(contents)
    code, output = run("pack", "--op", "l2norm", "--input", f"x={path}", "-o", tmp_path / "call.h5")
    assert (code, cause in output) == (2, True), output


def norm_file(path, shape=(4, 16), eps=1e-6):
    """Right for `eps`, which the file does not give."""
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    file = h5py.File(path, "w")
    file.attrs["op"] = "l2norm"
    file["inputs/x"], file["outputs/out"] = x, x / np.sqrt((x * x).sum(-1, keepdims=True) + np.float32(eps))
    return file


MISPLACED = {
    "parameters/eps": lambda file: file.create_group("parameters").attrs.create("eps", 0.5),
    "Params/eps": lambda file: file.create_dataset("Params/eps", data=0.5),
    "inputs/eps": lambda file: file["inputs"].attrs.create("eps", 0.5),
    "outputs/out/eps": lambda file: file["outputs/out"].attrs.create("eps", 0.5),
    "param/eps": lambda file: file.attrs.create("param", '{"eps": 0.5}'),
}


@pytest.mark.parametrize("place", MISPLACED)
def test_a_misplaced_parameter_is_refused(tmp_path, place):
    with norm_file(tmp_path / "call.h5") as file:
        MISPLACED[place](file)
    assert_refused(tmp_path / "call.h5", place)


def test_a_misplaced_optional_operand_is_refused(tmp_path):
    with h5py.File(respell(tmp_path / "call.h5"), "a") as file:
        file.pop("inputs/bias", None)
        file["input/bias"] = np.zeros(4)
    assert_refused(tmp_path / "call.h5", "input/bias")


@pytest.mark.parametrize(("key", "value"), [("inputs/eps", 0.5), ("params", '{"eps": 0.5}')])
def test_a_parameter_in_a_plain_place_counts(tmp_path, key, value):
    with norm_file(tmp_path / "call.h5", eps=0.5) as file:
        file[key] = value
    assert run("check", tmp_path / "call.h5")[0] == 0


def test_a_failure_names_the_defaults_that_were_assumed(tmp_path):
    path, packed = tmp_path / "call.h5", tmp_path / "packed.h5"
    with norm_file(path, eps=0.5) as file:
        file.create_group("config").attrs["epsilon"] = 0.5
    assert "assumed: eps=1e-06. Not read as parameters: config/epsilon" in run("check", path)[1]
    run("pack", "--op", "l2norm", "--input", f"x={path}", "--output", f"out={path}", "-o", packed)
    assert "assumed: eps=1e-06" in run("check", packed)[1]


def test_leading_axes_are_rows(tmp_path):
    path = tmp_path / "call.h5"
    with norm_file(path, (2, 5, 3, 16)) as file:
        file["inputs/x"].attrs["strides"] = (480, 96, 32, 1)
        file["outputs/out"].attrs["strides"] = (1000, 200, 16, 1)
    assert run("check", path)[0] == 0
    run("golden", "add", path, "--name", "kept", "--dir", tmp_path)
    shown = run("golden", "show", tmp_path / "kept.h5")[1]
    assert re.findall(r"strides .*", shown) == ["strides [32, 1]"], shown
    with h5py.File(path, "a") as file:
        file["outputs/out"] = file.pop("outputs/out")[()].swapaxes(1, 2)
    assert_refused(path, "inconsistent shapes")


def test_stray_links_and_nan_in_meta_do_no_harm(tmp_path):
    with norm_file(tmp_path / "call.h5") as file:
        file["latest"], file["debug/loop"] = h5py.SoftLink("/nowhere"), h5py.SoftLink("/debug")
        file["debug/weights"] = h5py.ExternalLink("absent.h5", "/x")
        file["debug/deep"] = h5py.SoftLink("/no/such/place")
        file.attrs["meta"] = json.dumps({"loss": np.nan, "range": [-np.inf, np.inf], "text": '"NaN'})
    assert run("check", tmp_path / "call.h5")[0] == 0
    assert '"NaN\n' in run("golden", "show", tmp_path / "call.h5")[1]
