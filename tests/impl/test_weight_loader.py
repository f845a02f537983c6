"""What the catalog cannot show of WeightLoader: messages, logging, progress, and training after."""

import inspect
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import nn
from torch.testing import assert_close

from torch_assay import WeightLoader


class Tied(nn.Module):
    """Only its config declares the tie. On two ranks it has uneven and empty shards."""

    def __init__(self):
        super().__init__()
        self.config = SimpleNamespace(tie_word_embeddings=True)
        self.embed = nn.Embedding(7, 4, padding_idx=5)
        self.mix = nn.Linear(4, 4)
        self.gain = nn.Linear(4, 1)
        self.head = nn.Linear(4, 7, bias=False)

    def get_input_embeddings(self):
        return self.embed

    def get_output_embeddings(self):
        return self.head

    def forward(self, tokens):
        hidden = self.mix(self.embed(tokens))
        return self.head(hidden * self.gain(hidden))


def empty():
    with torch.device("meta"):
        return Tied()


def stored(**changes):
    torch.manual_seed(0)
    tensors = {**Tied().state_dict(), "head.weight": None, **changes}
    return {key: tensor for key, tensor in tensors.items() if tensor is not None}


@pytest.fixture
def write(tmp_path):
    def write(tensors, name="model.safetensors"):
        save_file(tensors, tmp_path / name)
        return tmp_path

    return write


def test_signatures_can_be_inspected_and_the_class_extended(write):
    assert str(inspect.signature(WeightLoader.load)) == (
        "(model, weights_path, device=None, *, dtype=torch.float32, strict=False, progress=None)"
    )
    assert str(inspect.signature(WeightLoader._init_parameter)) == "(model, name)"

    class Mine(WeightLoader):
        pass

    assert Mine().load(empty(), write(stored())) is None


def test_missing_and_unexpected_keys_are_logged_or_under_strict_refused(write, caplog):
    folder, model = write(stored(**{"mix.bias": None, "extra": torch.ones(1)})), empty()
    with pytest.raises(ValueError, match=r"missing keys: mix\.bias; unexpected keys: extra"):
        WeightLoader.load(model, folder, "cpu", strict=True)
    assert all(parameter.is_meta for parameter in model.parameters())
    assert model.head.weight is not model.embed.weight

    WeightLoader.load(model, folder, "cpu")
    missing, unexpected = caplog.records
    assert (missing.name, missing.levelname) == ("torch_assay.loading", "WARNING")
    assert "missing keys: mix.bias" in missing.message
    assert "unexpected keys: extra" in unexpected.message
    assert torch.equal(model.mix.weight, stored()["mix.weight"])


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"other": torch.ones(1)}, "no key that matches.*needs embed.weight.*has other"),
        (
            stored(**{"mix.bias": torch.ones(3), "gain.bias": torch.ones(2)}),
            r"(?s)'mix.bias' has shape \(4,\) in the model and \(3,\).*'gain.bias'",
        ),
        (stored(**{"mix.bias": torch.ones(4, dtype=torch.complex64)}), "'mix.bias' is Complex"),
    ],
)
def test_a_refusal_says_why_and_leaves_the_model_alone(write, tensors, message):
    model = Tied().bfloat16()
    before = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    with pytest.raises(ValueError, match=message):
        WeightLoader.load(model, write(tensors), "cpu")
    assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_files_with_no_index_must_be_unambiguous_and_complete(write):
    folder = write(stored(), "a-00001-of-00002.safetensors")
    with pytest.raises(FileNotFoundError, match="needs 2 shards"):
        WeightLoader.load(empty(), folder, "cpu")
    write(stored(), "a-00002-of-00002.safetensors")
    with pytest.raises(ValueError, match="is in both"):
        WeightLoader.load(empty(), folder, "cpu")


@pytest.mark.parametrize(
    ("keywords", "error"),
    [
        ({"dtype": torch.int8}, TypeError),
        ({"progress": 1}, TypeError),
        ({"device": "meta"}, ValueError),
    ],
)
def test_bad_arguments_are_refused(write, keywords, error):
    with pytest.raises(error, match=f"WeightLoader: .*{next(iter(keywords))}"):
        WeightLoader.load(empty(), write(stored()), **keywords)


def test_a_tied_pair_that_differs_in_the_checkpoint_is_reported(write, caplog):
    same = stored(**{"head.weight": stored()["embed.weight"]})
    WeightLoader.load(empty(), write(same), "cpu", strict=True)
    assert not caplog.records
    WeightLoader.load(model := empty(), write(stored(**{"head.weight": torch.ones(7, 4)})), "cpu")
    assert "'embed.weight' and 'head.weight' differ" in caplog.text
    assert torch.equal(model.head.weight, stored()["embed.weight"])


def test_progress_is_a_bar_or_a_callback_and_silent_for_a_quick_load(write, capsys):
    folder, calls = write(stored()), []
    WeightLoader.load(empty(), folder, "cpu")
    WeightLoader.load(empty(), folder, "cpu", progress=lambda *counts: calls.append(counts))
    assert calls[-1] == (sum(tensor.nbytes for tensor in stored().values()),) * 2
    assert not capsys.readouterr().err
    WeightLoader.load(empty(), folder, "cpu", progress=True)
    assert "Loading weights: 100%" in capsys.readouterr().err


@pytest.mark.parametrize("make", [empty, Tied, lambda: Tied().bfloat16()])
def test_parameters_keep_their_identity_and_attributes(write, make):
    model = make()
    parameter = model.mix.weight.requires_grad_(False)
    parameter.no_decay = True
    WeightLoader.load(model, write(stored()), "cpu")
    assert model.mix.weight is parameter
    assert parameter.no_decay and not parameter.requires_grad
    assert_close(parameter, stored()["mix.weight"], rtol=0, atol=0)


def test_a_parameter_with_no_initialiser_is_named_in_a_warning(caplog):
    model = nn.ParameterDict(
        {"made": torch.full((2,), 3.0), "scale": torch.empty(2, device="meta")}
    )
    WeightLoader.load(model, None, "cpu")
    assert (model["made"].tolist(), model["scale"].tolist()) == ([3, 3], [1, 1])
    assert "keep their values: made" in caplog.text and "default values: scale" in caplog.text


def test_two_ranks(write):
    folder = write(stored())
    ranks = [subprocess.Popen([sys.executable, __file__, str(rank), folder]) for rank in range(2)]
    try:
        assert [rank.wait(timeout=240) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


def sharded():
    from torch.distributed.fsdp import fully_shard

    model, mesh = empty(), dist.init_device_mesh("cpu", (2,))
    fully_shard(model.mix, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def whole(model):
    return {key: tensor.full_tensor() for key, tensor in model.state_dict().items()}


def check_training_matches_an_unsharded_model(folder):
    plain, model = empty(), sharded()
    for each in (plain, model):
        WeightLoader.load(each, folder, "cpu")
        optimizer = torch.optim.SGD(each.parameters(), lr=0.5, foreach=False)
        for _ in range(3):
            each(torch.arange(7)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert_close(whole(model), dict(plain.state_dict()))


def check_random_values_are_rank_0s_unsharded_ones(rank):
    torch.manual_seed(0)
    WeightLoader.load(plain := empty(), None, "cpu")
    torch.manual_seed(rank)
    WeightLoader.load(model := sharded(), None, "cpu")
    assert_close(whole(model), dict(plain.state_dict()), rtol=0, atol=0)
    assert not plain.embed.weight[5].any()


def check_a_failure_on_one_rank_is_raised_on_both(rank, folder):
    with pytest.raises(FileNotFoundError, match=r"absent.*found by rank 1"):
        WeightLoader.load(sharded(), folder / "absent" if rank else folder, "cpu")

    def fail_while_reading(done, total):
        if rank == 1:
            raise OSError("the disk is gone")

    with pytest.raises(OSError, match=r"the disk is gone \(found by rank 1\)"):
        WeightLoader.load(sharded(), folder, "cpu", progress=fail_while_reading)


def run_rank(rank, folder):
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    check_training_matches_an_unsharded_model(folder)
    check_random_values_are_rank_0s_unsharded_ones(rank)
    check_a_failure_on_one_rank_is_raised_on_both(rank, folder)
    dist.destroy_process_group()


if __name__ == "__main__":
    run_rank(int(sys.argv[1]), Path(sys.argv[2]))
