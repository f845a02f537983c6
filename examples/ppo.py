"""Trains a causal model with LoRA, PPO-style, under FSDP2. See docs/ppo.md.

torchrun --nproc-per-node 2 examples/ppo.py --out assay.json
torchrun --nproc-per-node 2 examples/ppo.py --originals DIR --follow assay.json
"""

import argparse
import json
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator
from huggingface_hub import snapshot_download
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers import AutoConfig, AutoModelForCausalLM

import torch_assay
from assay_reference.originals import FILE_OF, Originals
from assay_reference.stand_ins import without_pinning

BATCH, PROMPT, RESPONSE = 8, 4, 24
# Of a loss or a norm, against the run that is followed.
ABSOLUTE_BOUND, RELATIVE_BOUND = 1e-5, 1e-3


def resident(key: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith(key))


def now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


class Meter:
    """The time in each utility."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)

    @contextmanager
    def __call__(self, name: str) -> Iterator[None]:
        dist.barrier()  # Waiting for a slower rank is not a utility's time.
        start = now()
        yield
        self.seconds[name] += now() - start


class MemoryMeter(Meter):
    """Also the peaks of the host's resident memory."""

    peak = utility_peak = 0

    @contextmanager
    def __call__(self, name: str) -> Iterator[None]:
        self.peak = max(self.peak, resident("VmHWM"))
        Path("/proc/self/clear_refs").write_text("5")
        before = resident("VmRSS")
        with super().__call__(name):
            yield
        if name != "load":
            self.utility_peak = max(self.utility_peak, resident("VmHWM") - before)


def add_adapters(model: Any) -> Any:
    lora = LoraConfig(r=16, target_modules=["c_attn", "c_fc"], fan_in_fan_out=True)
    return inject_adapter_in_model(lora, model)


@torch.no_grad()
def seed_adapters(model: Any) -> Any:
    """So that runs can be compared, however each has made its model."""
    generator = torch.Generator().manual_seed(0)
    for name, a in model.named_parameters():
        if "lora_A" in name:
            values = torch.randn(a.shape, generator=generator) / (3 * a.shape[1]) ** 0.5
            a.copy_(
                distribute_tensor(values, a.device_mesh, a.placements)
                if isinstance(a, DTensor)
                else values
            )
    return model


class Trainer:
    def __init__(self, utilities: Any, folder: str, device: str, meter: Meter) -> None:
        self.use, self.meter = utilities, meter
        for name in FILE_OF:
            getattr(utilities, name)  # An original's file is imported on first use: not in a step.
        self.accelerator = Accelerator(cpu=device == "cpu")
        self.device = self.accelerator.device
        self.model = self.load(folder)
        self.adapted = [m for m in self.model.modules() if isinstance(m, LoraLayer)]
        self.sharded = [m for m in self.model.modules() if isinstance(m, FSDPModule)]
        trained = [p for p in self.model.parameters() if p.requires_grad]
        self.optimizer = torch.optim.SGD(trained, lr=0.1)
        self.rewards = utilities.RunningMoments(self.accelerator)

    def load(self, folder: str) -> Any:
        mesh = init_device_mesh(self.device.type, (dist.get_world_size(),))
        with self.use.init_empty_weights():
            model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
        model.tie_weights()
        shard = partial(fully_shard, mesh=mesh, reshard_after_forward=False)
        is_assay = self.use.WeightLoader is torch_assay.WeightLoader
        shard(add_adapters(model) if is_assay else model.requires_grad_(False))
        with self.meter("load"):
            self.use.WeightLoader.load(model, folder, self.device.type)

        # The original loader cannot find weights that adapters have renamed.
        for layer in () if is_assay else add_adapters(model).modules():
            if isinstance(layer, LoraLayer):
                shard(layer.lora_A["default"])
                shard(layer.lora_B["default"])
        return seed_adapters(model).eval()

    @contextmanager
    def merged(self) -> Iterator[None]:
        """Rollouts use gathered weights with the adapters merged in."""
        with self.meter("merge"), self.use.patch_lora_merge(self.model):
            for layer in self.adapted:
                layer.merge()
        for module in self.sharded:
            module.unshard()
        yield
        for module in self.sharded:
            module.reshard()
        with self.meter("merge"), self.use.patch_lora_unmerge(self.model):
            for layer in self.adapted:
                layer.unmerge()

    @torch.no_grad()
    def roll_out(self, followed: Tensor | None) -> tuple[Tensor, Tensor]:
        """Tokens, and the responses' log-probs. Given tokens, it still samples, for the time."""
        prompts = torch.randint(self.model.config.vocab_size, (BATCH, PROMPT))
        tokens = (prompts if followed is None else followed[:, :PROMPT]).to(self.device)
        fresh, cache, logprobs = tokens, None, []
        with self.merged():
            for position in range(PROMPT, PROMPT + RESPONSE):
                output = self.model(fresh, past_key_values=cache, logits_to_keep=1)
                logits, cache = output.logits[:, -1], output.past_key_values
                probabilities = logits.softmax(-1)
                with self.meter("top-p"):
                    nucleus = self.use.top_p_logits(probabilities, 0.9)
                fresh = nucleus.cpu().multinomial(1)
                fresh = (fresh if followed is None else followed[:, [position]]).to(self.device)
                with self.meter("log-probs and entropy"):
                    logprobs.append(self.use.logprobs_from_logits(logits, fresh[:, 0]))
                tokens = torch.cat([tokens, fresh], 1)
        return tokens, torch.stack(logprobs, 1)

    def advantages(self, responses: Tensor) -> tuple[Tensor, float]:
        """A token earns 1 if its id is in the first fiftieth: GPT-2's most common pieces."""
        rewards = (responses < self.model.config.vocab_size // 50).float()
        returns = rewards.flip(1).cumsum(1).flip(1) / torch.arange(RESPONSE, 0, -1).to(rewards)
        with self.meter("moments and whitening"):
            mean, _ = self.rewards.update(rewards)
            scaled = returns / self.rewards.std
            return self.use.whiten(
                scaled, torch.ones_like(scaled), accelerator=self.accelerator
            ), mean

    def step(self, followed: Tensor | None) -> dict[str, Any]:
        tokens, old_logprobs = self.roll_out(followed)
        responses = tokens[:, PROMPT:]
        advantages, reward = self.advantages(responses)

        output = self.model(tokens[:, :-1], use_cache=False, logits_to_keep=RESPONSE).logits
        # The backward pass is cut at the logits, so that the utilities' part can be timed.
        logits = output.detach().requires_grad_()
        with self.meter("log-probs and entropy"):
            ratio = (self.use.logprobs_from_logits(logits, responses) - old_logprobs).exp()
            gain = torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
            loss = -gain.mean() - 0.01 * self.use.entropy_from_logits(logits).mean()
            loss.backward()
        output.backward(logits.grad)
        with self.meter("clipping"):
            norm = self.use.kai_zhang_clip_grad(self.model, 0.1)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return {"loss": loss.item(), "norm": norm, "reward": reward, "tokens": tokens.tolist()}


def train(
    utilities: Any, folder: str, device: str, count: int, followed: list[Any] | None
) -> dict[str, Any]:
    rank, meter = dist.get_rank(), MemoryMeter()
    trainer = Trainer(utilities, folder, device, meter)
    torch.manual_seed(1 + rank)
    loading = meter.seconds.pop("load")
    steps, start = [], now()
    for i in range(count):
        steps.append(
            trainer.step(torch.tensor(followed[rank]["steps"][i]["tokens"]) if followed else None)
        )
        if rank == 0:
            print(
                i + 1, *(f"{k} {steps[i][k]:.6f}" for k in ("loss", "norm", "reward")), flush=True
            )
    return {
        "load_seconds": loading,
        "seconds_a_step": (now() - start) / count,
        "utility_seconds_a_step": {name: total / count for name, total in meter.seconds.items()},
        "peak_bytes": max(meter.peak, resident("VmHWM")),
        "utility_peak_bytes": meter.utility_peak,
        "steps": steps,
    }


def agrees(ranks: list[Any], followed: list[Any]) -> bool:
    fine = True
    for key in ("loss", "norm"):
        ours, theirs = (
            torch.tensor(
                [[step[key] for step in rank["steps"]] for rank in run], dtype=torch.float64
            )
            for run in (ranks, followed)
        )
        print(f"largest difference in {key}: {(ours - theirs).abs().max():.2g}")
        fine &= ours.allclose(theirs, rtol=RELATIVE_BOUND, atol=ABSOLUTE_BOUND)
    return fine


def main() -> int:
    parser = argparse.ArgumentParser(
        description="Trains a GPT-2 with LoRA, PPO-style, under FSDP2."
    )
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2's name or folder")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--originals", metavar="DIR", help="use the originals in place of assay")
    parser.add_argument("--follow", type=Path, help="take this run's tokens, and compare with it")
    parser.add_argument("--out", type=Path, help="write each rank's steps, times and memory")
    options = parser.parse_args()
    followed = json.loads(options.follow.read_bytes()) if options.follow else None
    if options.steps < 1 or (followed and len(followed[0]["steps"]) != options.steps):
        parser.error("--steps must be positive, and the same as in a run that is followed")

    device = "cuda" if torch.cuda.is_available() else "cpu"
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    if followed and len(followed) != dist.get_world_size():
        parser.error(f"{options.follow} is from {len(followed)} ranks")
    folder = options.model
    if not Path(folder).is_dir():
        folder = snapshot_download(folder, allow_patterns=["config.json", "model.safetensors"])
    utilities: Any = torch_assay
    if options.originals:
        utilities = Originals(options.originals)
        utilities.WeightLoader = without_pinning(utilities.WeightLoader)
    ranks: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(ranks, train(utilities, folder, device, options.steps, followed))
    first = dist.get_rank() == 0
    dist.barrier()  # Gloo's threads abort if they still hold Python's tensors when it exits.
    dist.destroy_process_group()
    if not first:
        return 0
    print(json.dumps({key: value for key, value in ranks[0].items() if key != "steps"}, indent=1))
    if options.out:
        options.out.write_text(json.dumps(ranks))
    return 0 if followed is None or agrees(ranks, followed) else 1


if __name__ == "__main__":
    sys.exit(main())
