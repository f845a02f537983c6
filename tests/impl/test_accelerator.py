"""What the catalog cannot show, because its process already has an Accelerator."""

import subprocess
import sys

SCRIPT = """
import logging, sys, torch, torch_assay
assert "accelerate" not in sys.modules
logging.basicConfig(level=logging.INFO, stream=sys.stdout, format="%(message)s")
torch_assay.print_rank_0("logged")
try:
    torch_assay.to_cuda({"ids": torch.ones(1)})
except AttributeError as error:
    print(error)
"""


def test_before_setup_logging_works_and_the_rest_asks_for_it():
    printed = subprocess.check_output([sys.executable, "-c", SCRIPT], text=True)
    assert printed.splitlines() == ["logged", "to_cuda: call setup_accelerator() first"]
