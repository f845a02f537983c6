"""Compares WeightLoader with from_pretrained over transformers' architectures."""
