import pytest

import torch_assay


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)], scope="module")
def device(request):
    return request.param


@pytest.fixture(params=["tuned", "aten"])
def version(request):
    torch_assay.enable_tuned_kernels(request.param == "tuned")
    yield request.param
    torch_assay.enable_tuned_kernels(True)
