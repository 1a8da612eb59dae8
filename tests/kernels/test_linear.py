import pytest
import torch
import torch.nn.functional as F

import rollout
from rollout.kernels.cpu import linear
from rollout.kernels.cpu.linear import Weights
from tests import oracle, tiny

needs_mkl = pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="needs MKL")
LIBRARIES = ["onednn", pytest.param("mkl", marks=needs_mkl)]


def make_layers(sizes, k, *, bias, dtype=torch.float32):
    return [
        Weights((torch.randn(n, k) / k**0.5).to(dtype), torch.randn(n).to(dtype) if bias else None)
        for n in sizes
    ]


def assert_is_linear(products, layers, rows):
    weight = layers[0].weight
    x = torch.randn(1, rows, weight.shape[1] + 3).to(weight.dtype)[..., 3:]  # not contiguous
    tolerance = max(2e-5, 4 * torch.finfo(weight.dtype).eps)
    for out, (w, bias) in zip(products(x), layers, strict=True):
        expected = F.linear(x.double(), w.double(), None if bias is None else bias.double())
        assert out.dtype == weight.dtype
        torch.testing.assert_close(out.double(), expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("make", [linear.prepacked_products, linear.library_products])
@pytest.mark.parametrize("name", LIBRARIES)
def test_each_librarys_product_is_linear_at_any_row_count(name, make, dtype):
    if name == "mkl" and linear.compute_dtype(dtype) != torch.float32:
        pytest.skip("MKL packs fp32 only")
    for bias in (False, True):
        layers = make_layers([200, 72], 136, bias=bias, dtype=dtype)
        products = make(name, layers)
        for rows in (1, 3, 64, 300):
            assert_is_linear(products, layers, rows)


@pytest.mark.parametrize("vectors", ["AVX2", "AVX512"])  # LLVM splits vectors that are too wide
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("sizes", "k"), [([1], 3), ([8], 8), ([101, 9, 48], 72), ([101, 9, 48], 73), ([53], 2056)]
)
def test_the_matmul_kernel_is_linear_at_every_edge(vectors, dtype, sizes, k, monkeypatch):
    pytest.importorskip("numba")
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: vectors)
    layers = make_layers(sizes, k, bias=len(sizes) > 1, dtype=dtype)
    products = linear.matmul_products(layers)
    for rows in (1, 2, 8, 9, 16, 17, 33, 48, 49, 144, 145, 193, 300):
        assert_is_linear(products, layers, rows)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("sizes", "k"), [([1], 3), ([101, 9, 48], 73), ([53], 2056)])
def test_the_kernel_for_a_few_rows_is_linear_at_every_edge(dtype, sizes, k):
    pytest.importorskip("numba")
    layers = make_layers(sizes, k, bias=len(sizes) > 1, dtype=dtype)
    for rows in (1, 2, 4):
        assert_is_linear(linear.matvec_products(layers), layers, rows)


def test_the_matmul_kernel_keeps_nan_in_its_row_and_rounds_alike_on_any_threads(
    monkeypatch,
):
    pytest.importorskip("numba")
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    products, x = linear.matmul_products(make_layers([100], 64, bias=False)), torch.randn(5, 64)
    x[2, 7] = torch.nan
    threads, before = torch.get_num_threads(), products(x)[0]
    assert before.isnan().all(1).tolist() == before.isnan().any(1).tolist() == [0, 0, 1, 0, 0]
    torch.set_num_threads(1)
    try:
        assert torch.equal(products(x)[0].nan_to_num(), before.nan_to_num())
        assert torch.get_num_threads() == 1
    finally:
        torch.set_num_threads(threads)
    with pytest.raises(ValueError, match="64 features"):
        products(torch.randn(4, 32))


@pytest.mark.parametrize("weight", [torch.ones(64, 64).T, torch.ones(64, 64).half()])
def test_the_matmul_kernel_declines_what_it_cannot_read(weight):
    assert linear.matmul_products([Weights(weight, None)]) is None


@pytest.mark.parametrize("name", LIBRARIES)
def test_without_numba_the_engine_runs_on_packed_weights(library, name, monkeypatch):
    packed, pack = [], linear.prepacked_products
    monkeypatch.setattr("rollout.kernels.cpu.HAS_NUMBA", False)
    monkeypatch.setattr(linear, "choose_library", lambda dtype: name)
    monkeypatch.setattr(
        linear, "prepacked_products", lambda *a: packed.append(len(a[1])) or pack(*a)
    )
    model, prompts = tiny.wide_llama(library), tiny.prompts(9, 30)
    engine = rollout.Engine(model)
    oracle.assert_matches(model, prompts, engine.generate(prompts, max_new_tokens=2))
    assert not packed, "a short call does not repay packing"
    for _ in range(2):
        oracle.assert_matches(model, prompts, engine.generate(prompts, max_new_tokens=20, n=2))
        tiny.randomize(model, seed=1)
    assert set(packed) == {1, 2, 3}


@needs_mkl
@pytest.mark.parametrize(
    ("processor", "expected"), [("Intel(R) Xeon(R) Platinum", "mkl"), ("AMD EPYC", "onednn")]
)
def test_the_library_suits_the_processor(processor, expected, monkeypatch):
    assert linear.choose_library(torch.float32) in ("mkl", "onednn")  # reads the real name
    monkeypatch.setattr(linear, "_capabilities", lambda: {"cpu_name": processor})
    assert linear.choose_library(torch.float32) == expected


@pytest.mark.parametrize("name", LIBRARIES)
def test_the_chosen_product_is_linear_at_any_row_count(name, monkeypatch):
    monkeypatch.setattr(linear, "choose_library", lambda dtype: name)
    layers = make_layers([200, 72], 136, bias=True)
    products = linear.decoding_products(layers, prepack=True)
    for rows in (1, 4, 5, 144, 145, 600):
        assert_is_linear(products, layers, rows)
