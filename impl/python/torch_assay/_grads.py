"""Gradient clipping across ranks."""

from ._C.grads import kai_zhang_clip_grad

__all__ = ["kai_zhang_clip_grad"]
