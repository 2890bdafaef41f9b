"""ro.assert_close: verdicts from a plain torch function."""

import math

import pytest
import torch
import torch.nn.functional as F

import radiance_oracle as ro
from radiance_oracle.selftest.functions import SUBJECTS
from radiance_oracle.selftest.score import DTYPES, outcomes


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(dtype)


def rejects(actual, function, *arguments, match="the kernel is wrong"):
    with pytest.raises(AssertionError, match=match):
        ro.assert_close(actual, function, *arguments)


@pytest.mark.parametrize("name", SUBJECTS)
def test_right_kernels_pass_and_planted_faults_fail(name):
    for dtype in DTYPES:
        for outcome in outcomes(name, dtype):
            assert outcome.is_as_expected, f"{outcome.kernel}\n{outcome.report}"


def assigned(x, index, value):
    x = x.clone()
    x[index] = value
    return x


INDEX = torch.tensor([[2, 0], [-1, 1]])
OPERATORS = [
    "x.T", "x.permute(1, 0, 2).flatten(1)", "x[1:, ::2, -3:]", "x[:, 2]", "x[None, ..., None]", "x.flip(0, 2)",
    "x.roll(7)", "x.roll((1, -2), (0, 2))", "x.repeat(2, 1, 1, 2)", "x.repeat_interleave(3, 1)", "x.tril(1)",
    "x.unfold(2, 3, 2)", "x.diagonal(1, 1, 2)", "F.pad(x, (2, -1, 0, 1), value=0.3)",
    "torch.cat(x.split(4, 2)[::-1], 2)", "torch.stack(x.unbind(1), 2)", "x.as_strided((3, 4), (2, 5), 1)",
    "x.expand(2, 4, 5, 6)", "x[:, :0].sum(1) + y[:, 0]", "x[INDEX]", "x[:, INDEX]", "x[INDEX, :, INDEX.T]",
    "x[:, INDEX, INDEX[0]]", "x.index_select(2, INDEX[0])", "x.gather(1, n[:2, :3] % 5)",
    "x.take_along_dim(y.float().argsort(-1), -1)", "x.scatter(2, n[..., :1] % 6, 2.0)", "x.scatter_add(2, n % 6, y)",
    "assigned(x, (slice(None), INDEX[0]), y[:, :2])", "assigned(x, y > 0, 1.5)",
    "assigned(x, (INDEX[0], slice(None), INDEX[1]), y[:2, :, 0])", "assigned(x, (1, slice(1, None, 3)), y[0, :2])",
    "x.index_copy(0, INDEX[0], y[:2])", "x.index_fill(1, INDEX[0], 3)", "x.masked_fill(y > 0, -math.inf)",
    "F.one_hot(n % 4, 4)", "torch.eye(5) @ x.float()", "torch.linspace(0, 1, 6) * x", "torch.arange(0.5, 3.5, 0.5) * x",
    "x - y", "1 - x", "torch.add(x, y, alpha=0.3)", "2 / (y.abs() + 1)", "x**2", "x**3", "(x.abs() + 1) ** -1.5",
    "1.7**x", "x.abs().sqrt()", "(x.abs() + 1).rsqrt()", "x.exp2()", "x.expm1()", "x.abs().log1p()",
    "(x.abs() + 2).log2()", "x.erf()", "x.sin() + y.cos()", "x.tanh()", "x.sinh()", "x.sign() * y", "(x * 4).floor()",
    "(x * 4).round()", "(x * 4).trunc()", "x.clamp(-0.3, 0.7)", "x.clamp(min=y)", "torch.maximum(x, y)",
    "torch.addcmul(x, x, y, value=0.1)", "x.lerp(y, 0.2)", "F.softplus(x, 2)", "F.glu(x)", "F.hardsigmoid(x)",
    "F.hardtanh(x)", "F.softsign(x)", "F.prelu(x, y[0, :, 0])", "torch.where((x > 0) & ~(y <= x), x, 0.1)",
    "torch.nan_to_num(x)", "x.isnan() | (y > 0)", "torch.logaddexp(x, y)", "n // 7", "-n // 7",
    "torch.div(-n, 7, rounding_mode='trunc')", "n % -7", "n << 2", "(n >> 1) ^ n | 3", "n / 7", "~n",
    "(n * 9).to(torch.int8)", "n.to(torch.uint8) - 200", "1 << (n % 9)", "n.cumsum(1)", "(n > 20).sum()",
    "n.clamp(3, 30)", "x.sum()", "x.mean((0, 2), True)", "x.amin(1)", "x.max()", "x.var(1)",
    "x.std((1, 2), correction=0)", "x.norm(dim=1)", "x.logsumexp(1)", "x.log_softmax(1)", "x.softmax(0)", "x.cumsum(1)",
    "(x > 0).any(1)", "(x > -2).all(2)", "x.argmin(1)", "x.argmax()", "x.min(1)", "x.topk(2, 1, largest=False)",
    "x.sort(1)", "x.flatten() @ y.flatten()", "x[0] @ y[0, 0]", "torch.outer(x[0, 0], y[0, 0])",
    "torch.einsum('abc,adc->bd', x, y)", "torch.baddbmm(x[..., :5], x, y.mT, alpha=0.3)",
    "F.conv1d(x, y[:, :, :2], dilation=2, padding='same')", "F.conv1d(x, y.reshape(10, 1, 12)[..., :3], groups=5)",
    "F.scaled_dot_product_attention(x, y, y, x[..., :5] > -1, scale=0.3)",
    "F.scaled_dot_product_attention(x, y, y, x[..., :5])", "x.to(torch.float8_e5m2).view(torch.uint8)",
    "x.half().float()", "x.double() * 0.3", "F.cosine_similarity(x, y)", "x[0, 0] @ y[0].T",
    "F.layer_norm(x, [5, 6], y[0], y[1])", "F.layer_norm(x.float() + 300, [6])",
    "torch.searchsorted(torch.arange(-2.0, 3), x.float(), right=True)", "F.cross_entropy(x[0] * 30, n[0, :, 0] % 6)",
    "x.cumprod(1)", "x.prod(2)", "x.copysign(y * (n > 9))", "(x * (n > 9)).signbit()", "x.copysign(-0.0)",
    "x.scatter_reduce(2, n % 6, y, 'sum')", "F.conv2d(x, y.reshape(5, 4, 2, 3), y[0, :, 0], (2, 1), (1, 0), (1, 2))",
    "F.conv2d(x, y.reshape(4, 1, 5, 6)[..., :2, :3], groups=4)", "F.conv2d(x, y.reshape(10, 2, 3, 2), groups=2)",
    "F.conv3d(x[None], y.reshape(10, 1, 2, 2, 3), stride=(2, 2, 3))",
    "torch.view_as_real(torch.view_as_complex(x.float().view(4, 5, 3, 2))[:, INDEX] * 1j + 2)",
    "(torch.polar(x.float().abs(), y.float()).conj().mT.sum(0) * torch.complex(x[0].T.float(), y[0].T.float())).imag",
]  # fmt: skip


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("text", OPERATORS)
def test_an_operator_means_what_it_does_in_torch(text):
    function = eval(
        f"lambda x, y, n: {text}", {"torch": torch, "F": F, "math": math, "INDEX": INDEX, "assigned": assigned}
    )
    for dtype in (torch.bfloat16, torch.float32):
        arguments = normal(4, 5, 6, dtype=dtype), normal(4, 5, 6, dtype=dtype), torch.randint(50, (4, 5, 6))
        own = function(*arguments)
        ro.assert_close(own, function, *arguments)
        first, *rest = own if isinstance(own, tuple) else [own]
        rejects((~first if first.dtype == torch.bool else first + first.abs() // 2 + 1, *rest), function, *arguments)


def online_attention(q, k, v, block=32):
    """It rounds each block's weights before it knows the maximum or the denominator."""
    q = (q.float() * q.shape[-1] ** -0.5 * math.log2(math.e)).to(q.dtype).float()
    top, total, out = torch.full((*q.shape[:-1], 1), -math.inf), 0, 0
    for keys, values in zip(k.float().split(block, -2), v.float().split(block, -2), strict=True):
        scores = q @ keys.mT
        new = torch.maximum(top, scores.amax(-1, keepdim=True))
        weights, fade = (scores - new).exp2().to(k.dtype).float(), (top - new).exp2()
        top, total, out = new, total * fade + weights.sum(-1, keepdim=True), out * fade + weights @ values
    return (out / total).to(k.dtype)


@pytest.mark.parametrize("kind", ["ordinary", "peaked", "equal scores", "two scores", "one sign"])
def test_an_online_softmax_passes_even_where_its_errors_are_shared(kind):
    q, k, v = normal(2, 40, 64), normal(2, 1000, 64), normal(2, 1000, 64)
    q = {"peaked": q * 8, "equal scores": q * 0}.get(kind, q)
    k = k[:, :2].repeat(1, 500, 1) if kind == "two scores" else k
    v = v.abs() + 3 if kind in ("one sign", "two scores") else v
    ro.assert_close(online_attention(q, k, v), F.scaled_dot_product_attention, q, k, v)
    rejects(online_attention(q, k, v) * 1.03, F.scaled_dot_product_attention, q, k, v)


def test_a_long_causal_prefill_shows_one_key_too_many():
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    q, k, v = (normal(1, 2, 700, 32) for _ in range(3))
    ro.assert_close(attend(q, k, v), attend, q, k, v)
    mask = torch.ones(700, 700, dtype=torch.bool).tril()
    mask[256:288] |= mask[257:289].clone()
    rejects(F.scaled_dot_product_attention(q, k, v, mask), attend, q, k, v)


def test_any_legal_choice_passes_and_weights_follow_it():
    logits = torch.tensor([[1.0, 3, 3, 2, 0], [5, 4, 4, 1, 4]])

    def route(logits):
        return logits.softmax(-1).topk(2)

    def kernel(ids):
        return logits.softmax(-1).gather(-1, torch.tensor(ids)), torch.tensor(ids, dtype=torch.int32)

    for ids in ([[1, 2], [0, 1]], [[2, 1], [0, 4]]):
        ro.assert_close(kernel(ids), route, logits)
    for ids in ([[1, 1], [0, 1]], [[1, 3], [0, 1]], [[1, 2], [1, 0]]):
        rejects(kernel(ids), route, logits)


def test_codes_follow_the_kernels_own_scale():
    def quantize(x):
        scale = x.abs().amax(-1, keepdim=True) / 127
        return (x.float() / scale).round().to(torch.int8), scale

    x = normal(64, 256)
    exact = x.float().abs().amax(-1, keepdim=True) / 127
    ro.assert_close(((x.float() / exact).round().to(torch.int8), exact.bfloat16()), quantize, x)
    rejects(((x.float() / exact).to(torch.int8), exact.bfloat16()), quantize, x, match="out0")


def test_a_rope_may_be_written_in_complex_numbers():
    def rope(x, turns):
        pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
        return torch.view_as_real(pairs * turns[:, None]).flatten(-2).type_as(x)

    x, turns = normal(9, 4, 32), torch.polar(torch.ones(9, 16), 3 * torch.randn(9, 16))
    out = rope(x, turns)
    ro.assert_close(out, rope, x, turns)
    ro.assert_close(out, lambda x: rope(x, turns), x)
    rejects(out, rope, x, turns.conj())


def test_a_cross_entropy_may_subtract_the_logit_from_the_logsumexp():
    def loss(logits, labels):
        return F.cross_entropy(logits, labels, reduction="none")

    logits = 30 + 8 * normal(64, 1000, dtype=torch.float32)
    labels = logits.argmax(1)
    ro.assert_close(logits.logsumexp(1) - logits.amax(1), loss, logits, labels)
    rejects(logits[:, :-8].logsumexp(1) - logits.amax(1), loss, logits, labels)


def test_additions_in_f16_may_overflow_on_the_way():
    def gather_up(rows, places):
        return rows.new_zeros(1, 64).index_add(0, places, rows)

    rows, places = normal(3, 64, dtype=torch.float16), torch.zeros(3, dtype=torch.long)
    rows[:, 0] = torch.tensor([40000, 40000, -50000])
    out = (rows[0] + rows[1] + rows[2])[None]
    assert out[0, 0] == math.inf
    ro.assert_close(out, gather_up, rows, places)
    rejects(out.roll(1), gather_up, rows, places)


def add_and_norm(x, residual):
    residual += x
    return F.rms_norm(residual, x.shape[-1:])


def test_an_argument_that_is_changed_in_place_is_an_output():
    x, before = normal(8, 64), normal(8, 64)
    after, kept = before.clone(), before.clone()
    out = add_and_norm(x, after)
    ro.assert_close((out, after), add_and_norm, x, before)
    ro.assert_close({"residual": after, "out": out}, add_and_norm, x, residual=before)
    assert torch.equal(before, kept)
    rejects((out, kept), add_and_norm, x, before, match="residual: .* outside")
    rejects(out, add_and_norm, x, before, match="changes residual in place")
    with pytest.raises(ro.InputError, match="a clone from before"):
        ro.assert_close((out, after), add_and_norm, x, after)


def test_a_function_may_only_write_through_views():
    def write(cache, k, slots):
        cache.view(-1, 8)[slots] = k

    before, k, slots = normal(4, 4, 8), normal(3, 8), torch.tensor([9, 0, 14])
    after = before.clone()
    write(after, k, slots)
    ro.assert_close(after, write, before, k, slots)
    after[1, 1, 1] += 1
    rejects(after, write, before, k, slots)
    with pytest.raises(AssertionError, match="index 16 is outside"):
        ro.assert_close(after, write, before, k, slots + 2)


def test_modules_dicts_and_strided_tensors():
    layer = torch.nn.Sequential(torch.nn.Linear(32, 48), torch.nn.GELU(), torch.nn.LayerNorm(48)).bfloat16()
    x = normal(64, 20).T[:, ::2].requires_grad_()
    out = layer(x)
    ro.assert_close(out, layer, x)
    with torch.inference_mode():
        ro.assert_close({"b": out * 2, "a": out}, lambda parts: {"a": (y := layer(parts[0])), "b": y * 2}, [x])
    ro.assert_close(x.exp(), torch.exp, x)
    layer[0].weight.data.mul_(-1)
    rejects(out, layer, x)


def test_a_trace_is_not_used_once_the_function_has_changed():
    x, settings = normal(8, 32), {"scale": 3.0, "weight": normal(32)}

    def scaled(x):
        return x * settings["scale"] * settings["weight"]

    for change in ({}, {"scale": 5.0}, {"weight": normal(32)}):
        earlier = scaled(x)
        settings |= change
        ro.assert_close(scaled(x), scaled, x)
        if change:
            rejects(earlier, scaled, x)


def branches(x):
    if x.sum() > 0:
        return x
    return -x


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (branches, r"__bool__ at .*test_assert_close.py:\d+: control flow.*\n +if x.sum\(\) > 0:"),
        (lambda x: x[x > 0], "__getitem__ at .*depends on a tensor's values"),
        (lambda x: x * x.max().item(), "item at .*depends on a tensor's values"),
        (lambda x: x.cummax(0), r"cummax at .*test_assert_close.py:\d+: .* is not supported"),
        (lambda x: torch.fft.fft(x).real, "fft at .*not supported"),
        (lambda x: x + torch.rand_like(x), "rand_like at .*not supported"),
    ],
)
def test_what_cannot_be_traced_is_refused_with_its_line(function, message):
    x = normal(4, 4, dtype=torch.float32)
    with pytest.raises(ro.InputError, match=message):
        ro.assert_close(x, function, x)


def test_another_shape_or_dtype_fails_and_no_evidence_is_no_pass():
    x = normal(4, 8)
    rejects(x.exp()[:2], torch.exp, x, match=r"shape \[2, 8\]")
    rejects(x.exp().half(), torch.exp, x, match="float16")
    rejects(x, torch.exp, x * math.nan, match="nothing was shown")


def test_tf32_fails_with_its_name_unless_torch_allows_it():
    x, y = normal(32, 64, dtype=torch.float32), normal(64, 32, dtype=torch.float32)
    cut = [(factor.view(torch.int32) & ~0x1FFF).view(torch.float32) for factor in (x, y)]
    out = cut[0] @ cut[1]
    rejects(out, torch.matmul, x, y, match="TF32")
    torch.set_float32_matmul_precision("high")
    try:
        ro.assert_close(out, torch.matmul, x, y)
    finally:
        torch.set_float32_matmul_precision("highest")
