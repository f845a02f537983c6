"""Merging LoRA adapters into their base weights."""

from ._C.lora import patch_lora_merge, patch_lora_unmerge

__all__ = ["patch_lora_merge", "patch_lora_unmerge"]
