"""The example for TRL trains as stock TRL does, on one rank and under FSDP2."""

import inspect
import os
import string
import subprocess
import sys
from pathlib import Path

import pytest
from causal_models import tiny
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

pytest.importorskip("trl")


@pytest.mark.parametrize("ranks", [1, 2])
def test_three_steps_agree_in_loss_gradients_and_entropy(tmp_path, ranks):
    letters = ["<pad>", "<eos>", *string.ascii_letters, *string.digits, " ", "!", "Ġ"]
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(models.BPE({each: i for i, each in enumerate(letters)}, [])),
        pad_token="<pad>",
        eos_token="<eos>",
    )
    for kind, settings in (("qwen2", {}), ("gemma2", {"final_logit_softcapping": 1.5})):
        tiny(kind, vocab_size=80, eos_token_id=1, **settings).save_pretrained(tmp_path / kind)
        tokenizer.save_pretrained(tmp_path / kind)
    launch = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"] * (ranks > 1)
    command = [sys.executable, *launch, Path(__file__).with_name("grpo_steps.py"), tmp_path]
    settings = {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
    subprocess.run(command, env=os.environ | settings, check=True, timeout=600)


def test_the_change_to_the_trainer_is_twenty_lines_at_most():
    from torch_assay.examples.grpo import AssayGRPOTrainer

    assert len(inspect.getsourcelines(AssayGRPOTrainer)[0]) <= 20
