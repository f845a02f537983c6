"""The steps of examples/ppo.py in one process, with no sharding, merging or utility."""

from typing import Any

import torch
from torch import Tensor

from . import Exact


def steps(model: Any, tokens: Tensor, response: int, rank: int) -> list[dict[str, Exact]]:
    """One rank's loss, and the gradient norm. `tokens` is (steps, ranks, batch, length)."""
    trained = [parameter for parameter in model.double().parameters() if parameter.requires_grad]
    optimizer = torch.optim.SGD(trained, lr=0.1)
    responses = tokens[..., -response:]
    rewards = (responses < model.config.vocab_size // 50).double()
    found = []
    for step, batches in enumerate(tokens):
        returns = torch.stack([rewards[step, ..., i:].mean(-1) for i in range(response)], -1)
        returns /= rewards[: step + 1].std()
        advantages = (returns - returns.mean()) / (returns.var(correction=0) + 1e-6).sqrt()
        losses = []
        for batch, advantage in zip(batches, advantages, strict=True):
            policy = model(batch[:, :-1], logits_to_keep=response).logits.log_softmax(-1)
            chosen = policy.gather(-1, batch[:, -response:, None])[..., 0]
            # The rollout's policy is this one, so the ratio is 1 and is never clipped.
            gain = (chosen - chosen.detach()).exp() * advantage
            loss = -gain.mean() + 0.01 * (policy.exp() * policy).sum(-1).mean()
            (loss / len(batches)).backward()
            losses.append(loss.detach().cpu())
        norm = torch.nn.utils.clip_grad_norm_(trained, 0.1).cpu()
        optimizer.step()
        optimizer.zero_grad()
        # Whitened advantages are of size 1.
        found.append({"loss": Exact(losses[rank], None, 1.0), "norm": Exact(norm, None, norm)})
    return found
