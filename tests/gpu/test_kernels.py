"""Compares the CUDA kernels with the CPU kernels: on a GPU, and on any machine as serial host code."""

import shutil
import subprocess

import pytest
import torch
from helpers import ROOT, assert_close, load_golden, needs_gpu
from op_calls import OP_NAMES, create_op_calls, run_with_gradients

from rotdet import ops
from rotdet.geometry import native


@pytest.fixture(scope="module")
def serial_kernels(tmp_path_factory):
    if not shutil.which("c++"):
        pytest.skip("needs a C++ compiler")
    library = tmp_path_factory.mktemp("serial") / "kernels.so"
    flags = ["-std=c++17", "-O1", "-shared", "-fPIC", f"-I{ROOT}/tests/gpu/serial", "-x", "c++"]
    subprocess.run(["c++", *flags, ROOT / "rotdet/csrc/cuda_kernels.cu", "-o", library], check=True)
    kernels = native.Kernels(library)
    kernels._functions = native.load_cpu_kernels()._functions | kernels._functions  # adds the CPU-only kernels
    return kernels


@pytest.fixture(params=["serial", pytest.param("cuda", marks=needs_gpu)])
def on_cuda_kernels(request, monkeypatch):
    def call(function, tensors):
        if request.param == "cuda":
            assert native.load_cuda_kernels() is not None, "the CUDA kernels were not built"
            with torch.cuda.stream(torch.cuda.Stream()):
                return [result.cpu() for result in run_with_gradients(function, [tensor.cuda() for tensor in tensors])]
        kernels = request.getfixturevalue("serial_kernels")
        with monkeypatch.context() as patch:
            patch.setattr(native, "load_cpu_kernels", lambda: kernels)
            return run_with_gradients(function, tensors)

    return call


@pytest.mark.parametrize(("count", "channels"), [(0, 8), (70, 24), (2500, 296)])
@pytest.mark.parametrize("name", OP_NAMES)
def test_cuda_kernels_match_cpu_kernels(on_cuda_kernels, name, count, channels):
    call = create_op_calls(count, channels)[name]
    for actual, expected in zip(on_cuda_kernels(*call), run_with_gradients(*call), strict=True):
        assert actual.dtype == expected.dtype
        assert_close(actual, expected, atol=5e-4 if actual.is_floating_point() else 0, rtol=0)


def test_iou_of_hard_pairs_matches_shapely(on_cuda_kernels):
    pairs = load_golden("iou_hard_pairs")
    assert_close(
        on_cuda_kernels(lambda a, b: ops.box_iou_rotated(a, b, aligned=True), [pairs["a"], pairs["b"]])[0],
        pairs["iou"],
        1e-6,
    )


def test_cuda_library_is_built_if_nvcc_is_installed():
    if not shutil.which("nvcc"):
        pytest.skip("needs nvcc")
    assert native.load_cuda_kernels().library.rotdet_error(2) == b"out of memory"


@needs_gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", ["align_conv", "roi_align", "riroi_align"])
def test_half_precision_features_match_float32(name, dtype):
    function, tensors = create_op_calls()[name]
    results = run_with_gradients(
        function, [tensor.to("cuda", dtype if tensor.requires_grad else None) for tensor in tensors]
    )
    for actual, expected in zip(results, run_with_gradients(function, tensors), strict=True):
        assert actual.dtype == dtype
        assert_close(actual, expected, atol=0.02 * expected.abs().max().item(), rtol=0)
