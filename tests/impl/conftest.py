import pytest
import torch

import torch_assay

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    return request.param


@pytest.fixture(params=["tuned", "aten"])
def version(request):
    torch_assay.enable_tuned_kernels(request.param == "tuned")
    yield request.param
    torch_assay.enable_tuned_kernels(True)
