"""TRL's GRPOTrainer, with assay's log-probs and entropy. See docs/grpo.md.

python examples/grpo.py
torchrun --nproc-per-node 2 examples/grpo.py
"""

import argparse
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method
from trl import GRPOConfig, GRPOTrainer

from torch_assay import token_stats_from_model


class AssayGRPOTrainer(GRPOTrainer):
    def _get_per_token_logps_and_entropies(
        self, model: Any, input_ids: Any, attention_mask: Any, logits_to_keep: int,
        batch_size: int | None = None, compute_entropy: bool = False, **more: Any,
    ) -> Any:  # fmt: skip
        if any(value is not None and value is not False for value in more.values()):
            raise NotImplementedError("images, sampling masks and a router's loss are not covered")
        logprobs, entropy = [], []
        for rows in torch.arange(len(input_ids)).split(batch_size or len(input_ids)):
            scored = attention_mask[rows, 1:]
            scored[:, :-logits_to_keep] = 0
            stats = token_stats_from_model(
                model, input_ids[rows], attention_mask=attention_mask[rows],
                mask=scored, temperature=self.temperature, dtype=torch.float32,
            )  # fmt: skip
            logprobs.append(stats[0][:, -logits_to_keep:])
            entropy.append(stats[1][:, -logits_to_keep:])
        return torch.cat(logprobs), torch.cat(entropy) if compute_entropy else None, None


def variety(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """Rewards common tokens, and different ones."""
    return [sum(1 / (1 + token) ** 0.25 for token in set(ids)) for ids in completion_ids]


def shard(model: Any, accelerator: Any) -> None:
    """By hand, because Accelerate gives CPU ranks DDP whatever they ask for."""
    mesh = init_device_mesh(accelerator.device.type, (accelerator.num_processes,))
    for unit in (*model.get_decoder().layers, model):
        fully_shard(unit, mesh=mesh, reshard_after_forward=False)
    register_fsdp_forward_method(model, "generate")
    model._is_accelerate_prepared = True


def make_trainer(model: str, stock: bool = False, **settings: Any) -> GRPOTrainer:
    """Under torchrun, the model is sharded by FSDP2."""
    defaults = {
        "per_device_train_batch_size": 4,
        "num_generations": 4,
        "max_completion_length": 16,
        "learning_rate": 1e-3,
        "temperature": 0.8,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "use_cpu": not torch.cuda.is_available(),
        "bf16": False,
        "model_init_kwargs": {"dtype": torch.float32},
    }
    prompts = [f"Write a line about the number {n}{'!' * (n % 3)}" for n in range(64)]
    trainer = (GRPOTrainer if stock else AssayGRPOTrainer)(
        model,
        reward_funcs=variety,
        args=GRPOConfig(**defaults | settings),
        train_dataset=Dataset.from_dict({"prompt": prompts}),
        peft_config=LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"),
    )
    if trainer.accelerator.num_processes > 1:
        shard(trainer.model, trainer.accelerator)
    return trainer


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a causal model by GRPO, with LoRA.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--stock", action="store_true", help="leave TRL as it is")
    options = parser.parse_args()
    make_trainer(options.model, options.stock, max_steps=options.steps).train()


if __name__ == "__main__":
    main()
