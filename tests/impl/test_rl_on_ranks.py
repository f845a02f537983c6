"""Sharded heads, wrapped models and LoRA on shards, on four real ranks, against unsharded ones."""

from ranks import on_four_ranks


def test_every_layout_gives_what_the_unsharded_model_does(tmp_path):
    ranks = on_four_ranks("rl_on_ranks.py", tmp_path)
    assert all(ranks)
    failures = {name: text for rank in ranks[::-1] for name, text in rank.items() if text}
    assert not failures, "\n".join(f"{name}: {text}" for name, text in failures.items())
