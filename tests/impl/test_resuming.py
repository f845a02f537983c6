"""Resuming from, and saving, what a real Trainer leaves on the disk."""

import contextlib
import errno
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers.distributed import DistributedConfig

import torch_assay as ta
from assay_records.training.hosts import fresh_accelerate

SHARDS_AS_IT_LOADS = hasattr(DistributedConfig, "fsdp_size")


def tiny_model():
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=9,
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        tie_word_embeddings=True,
    )
    return transformers.LlamaForCausalLM(config)


def trainer_of(model, folder, **options):
    options |= {"use_cpu": True, "report_to": "none", "disable_tqdm": True}
    arguments = transformers.TrainingArguments(folder, max_steps=10, save_steps=2, **options)
    rows = [{"input_ids": torch.arange(4), "labels": torch.arange(4)}] * 8
    return transformers.Trainer(model, arguments, train_dataset=rows)


class Interruption(transformers.TrainerCallback):
    def __init__(self, how):
        self.how = how

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == 3 and self.how:
            if self.how == "crash":
                raise KeyboardInterrupt
            control.should_training_stop = True
            control.should_save = self.how == "save and stop"


@pytest.fixture
def train(tmp_path):
    """Trains into tmp_path for 10 steps, or until step 3. The hub is a mock."""

    def train(how=None, **options):
        trainer = trainer_of(tiny_model(), tmp_path, **options)
        trainer.push_in_progress = None  # As init_hf_repo leaves it.
        trainer.add_callback(Interruption(how))
        with contextlib.suppress(KeyboardInterrupt):
            trainer.train()
        return trainer

    with (
        fresh_accelerate(),
        mock.patch.object(transformers.Trainer, "init_hf_repo"),
        mock.patch("transformers.trainer.hf_api"),
    ):
        yield train


def search(folder):
    answers = {ta.get_checkpoint_path(folder, complete=complete) for complete in (False, True)}
    ((path, goes_on),) = answers
    return path and os.path.relpath(path, folder), goes_on


def test_a_checkpoint_counts_only_once_its_last_file_is_whole(train, tmp_path):
    train("crash")
    whole, newest = tmp_path / "checkpoint-2", tmp_path / "checkpoint-4"
    newest.mkdir()
    for file in sorted(whole.iterdir(), key=lambda file: file.name == "trainer_state.json"):
        assert search(tmp_path) == ("checkpoint-2", True)
        (newest / file.name).write_bytes(file.read_bytes()[:-9])
        assert search(tmp_path) == ("checkpoint-2", True)
        shutil.copy(file, newest)
    assert search(tmp_path) == ("checkpoint-4", True)

    shutil.rmtree(whole)
    (newest / "trainer_state.json").unlink()
    assert search(tmp_path) == (None, True)


@pytest.mark.parametrize(("how", "step"), [("crash", 2), ("stop", 2), ("save and stop", 3)])
def test_what_push_to_hub_copies_is_not_the_final_model(train, tmp_path, how, step):
    train(how, push_to_hub=True)
    assert (tmp_path / "config.json").exists()
    assert search(tmp_path) == (f"checkpoint-{step}", True)


@pytest.mark.parametrize(
    ("how", "push"),
    [(None, False), (None, True), ("stop", False), ("stop", True), ("save and stop", False)],
)
def test_a_run_that_saved_its_model_is_finished(train, tmp_path, how, push):
    ta.safe_save_model_for_hf_trainer(train(how, push_to_hub=push), tmp_path)
    assert search(tmp_path) == (".", False)


def test_a_model_saved_before_the_latest_checkpoint_is_not_final(train, tmp_path):
    tiny_model().save_pretrained(tmp_path)
    train("crash")
    assert search(tmp_path) == ("checkpoint-2", True)


def test_a_final_model_that_is_not_whole_is_not_final(train, tmp_path):
    model = train().model
    model.save_pretrained(tmp_path)
    weights = tmp_path / "model.safetensors"
    os.truncate(weights, weights.stat().st_size - 1)
    assert search(tmp_path) == ("checkpoint-10", True)
    weights.unlink()
    assert search(tmp_path) == ("checkpoint-10", True)
    model.save_pretrained(tmp_path, max_shard_size="1KB")
    assert search(tmp_path) == (".", False)
    max(tmp_path.glob("*.safetensors")).unlink()
    assert search(tmp_path) == ("checkpoint-10", True)


def test_a_model_that_is_not_whole_is_not_final_in_a_run_of_no_trainer(tmp_path):
    model = tiny_model()
    model.save_pretrained(tmp_path, max_shard_size="1KB")
    assert ta.get_checkpoint_path(tmp_path) == (str(tmp_path), False)
    max(tmp_path.glob("*.safetensors")).unlink()
    assert ta.get_checkpoint_path(tmp_path) == (None, True)
    for shard in tmp_path.glob("*.safetensors"):
        shard.unlink()
    model.save_pretrained(tmp_path / "checkpoint-7")
    assert ta.get_checkpoint_path(tmp_path) == (str(tmp_path / "checkpoint-7"), True)


def test_a_save_that_fails_does_not_look_finished(train, tmp_path):
    trainer, folder = train("crash"), tmp_path / "final"
    full = mock.patch("transformers.modeling_utils.safe_save_file", side_effect=OSError("full"))
    with full, pytest.raises(OSError, match="full"):
        ta.safe_save_model_for_hf_trainer(trainer, folder)
    assert search(folder) == (None, True)


@pytest.fixture
def run():
    """A run's folder, in a test that permissions apply to even if it is root's."""
    user = os.geteuid()
    os.seteuid(user or 65534)
    try:
        with tempfile.TemporaryDirectory(dir="/tmp") as root:
            Path(root, "run/checkpoint-1").mkdir(parents=True)
            Path(root, "run/checkpoint-1/trainer_state.json").write_text("{}")
            yield Path(root, "run")
    finally:
        os.seteuid(user)


@pytest.mark.parametrize(
    ("place", "mode"),
    [
        *[(".", mode) for mode in (0, 0o400, 0o100)],
        ("checkpoint-1", 0),
        ("checkpoint-1/trainer_state.json", 0),
    ],
)
def test_what_may_not_be_read_is_not_taken_for_absent(run, place, mode):
    (run / place).chmod(mode)
    with pytest.raises(PermissionError) as caught:
        ta.get_checkpoint_path(run)
    assert caught.value.filename.startswith(str(run / place))


def test_a_forbidden_folder_is_not_taken_for_a_name_on_a_hub(run):
    run.chmod(0)
    with pytest.raises(PermissionError):
        ta.is_local(run / "checkpoint-1")


def test_a_folder_that_cannot_be_listed_is_an_os_error(tmp_path):
    with pytest.raises(OSError) as caught:
        ta.get_checkpoint_path(tmp_path / ("x" * 300))
    assert caught.value.errno == errno.ENAMETOOLONG


def test_sharded_models_are_saved_whole_on_two_ranks(tmp_path):
    tiny_model().save_pretrained(tmp_path / "plain")
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    environment |= {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    ranks = [
        subprocess.Popen(
            [sys.executable, __file__, tmp_path], env=environment | {"RANK": r, "LOCAL_RANK": r}
        )
        for r in "01"
    ]
    try:
        assert [rank.wait(200) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    for name in ["fully_shard"] + ["from_pretrained"] * SHARDS_AS_IT_LOADS:
        assert load_file(tmp_path / name / "model.safetensors")
        loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / name)
        assert_close(loaded.state_dict(), tiny_model().state_dict(), rtol=0, atol=0)
    assert not (tmp_path / "refused").exists()


def run_rank(folder):
    from torch.distributed._shard import sharded_tensor
    from torch.distributed.fsdp import fully_shard

    rank = int(os.environ["RANK"])
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    model = tiny_model()
    trainer = trainer_of(model, folder)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=dist.init_device_mesh("cpu", (2,)))
    model(torch.arange(4)[None])  # It leaves the root's weights gathered.
    ta.safe_save_model_for_hf_trainer(trainer, folder / "fully_shard")

    part = sharded_tensor.Shard.from_tensor_and_offsets(torch.ones(1), [rank], rank)
    state = {"weight": sharded_tensor.init_from_local_shards([part], 2)}
    trainer.model = SimpleNamespace(state_dict=lambda: state)
    with pytest.raises(TypeError, match="FULL_STATE_DICT"):
        ta.safe_save_model_for_hf_trainer(trainer, folder / "refused")

    if SHARDS_AS_IT_LOADS:
        model = transformers.AutoModelForCausalLM.from_pretrained(
            folder / "plain", distributed_config=DistributedConfig(fsdp_size=2)
        )
        trainer = trainer_of(model, folder, save_strategy="no")
        ta.safe_save_model_for_hf_trainer(trainer, folder / "from_pretrained")

    dist.destroy_process_group()


if __name__ == "__main__":
    run_rank(Path(sys.argv[1]))


@pytest.mark.parametrize("settings", ['{"learning_rate": NaN}', '{"model_type": "llama"}'])
def test_settings_without_a_model_do_not_end_a_run(tmp_path, settings):
    (tmp_path / "config.json").write_text(settings)
    (tmp_path / "training_args.bin").touch()
    assert ta.get_checkpoint_path(str(tmp_path)) == (None, True)
    (tmp_path / "checkpoint-2").mkdir()
    assert ta.get_checkpoint_path(str(tmp_path)) == (str(tmp_path / "checkpoint-2"), True)
    (tmp_path / "final.pt").touch()
    assert ta.get_checkpoint_path(str(tmp_path)) == (str(tmp_path), False)
