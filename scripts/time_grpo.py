"""Times the GRPO loss's forward and backward pass, with assay and with stock TRL, in turns.

It prints JSON. `peak_bytes` is the most that the pass allocates at once. See docs/grpo.md.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile
from trl import GRPOTrainer

from torch_assay.examples.grpo import AssayGRPOTrainer, make_trainer


def seconds(work: Callable[[], None]) -> float:
    start = time.perf_counter()
    work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def peak_bytes(work: Callable[[], None]) -> int:
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    results: Any = profiler.profiler
    events = [each for each in results.kineto_results.events() if each.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda each: each.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    for name, default in (("batch", 4), ("prompt", 32), ("completion", 128), ("rounds", 5)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    trainer = make_trainer(options.model, max_steps=1)
    model = trainer.model.train()
    model.gradient_checkpointing_enable()  # As TRL's default has it, once training starts.
    trainer.current_gradient_accumulation_steps = 1

    torch.manual_seed(0)
    inputs = {"advantages": torch.randn(options.batch)}
    for part, length in (("prompt", options.prompt), ("completion", options.completion)):
        inputs[f"{part}_ids"] = torch.randint(model.config.vocab_size, (options.batch, length))
        inputs[f"{part}_mask"] = torch.ones(options.batch, length, dtype=torch.int64)
    inputs["num_items_in_batch"] = inputs["completion_mask"].sum()
    inputs = {name: tensor.to(model.device) for name, tensor in inputs.items()}

    def pass_of(kind: type) -> Callable[[], None]:
        def work() -> None:
            trainer.__class__ = kind
            trainer.compute_loss(model, inputs).backward()
            model.zero_grad()

        return work

    passes = {"stock": pass_of(GRPOTrainer), "assay": pass_of(AssayGRPOTrainer)}
    peaks = {name: peak_bytes(work) for name, work in passes.items()}
    rounds = [{name: seconds(work) for name, work in passes.items()} for _ in range(options.rounds)]
    found = {
        name: {"seconds": statistics.mean(each[name] for each in rounds), "peak_bytes": peaks[name]}
        for name in passes
    }
    print(json.dumps(vars(options) | found, indent=1))


if __name__ == "__main__":
    main()
