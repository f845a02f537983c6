"""Small models of any architecture, made by shrinking its default config."""

import re
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

MOST_PARAMETERS = 40_000_000
VOCABULARY = 128

_DEPTH = re.compile(r"(num_|n_)?((hidden|encoder|decoder)_)?layers?|depth|num_blocks")
# The first pattern that a whole field name matches gives its size.
_SIZES = {
    r".*vocab_size.*": VOCABULARY,
    r".*(key_value|kv)_heads?|.*(attention|num|n)_heads?": 4,
    r"qk_(rope|nope)_head_dim|rotary_dim": 8,
    r"qk_head_dim|v_head_dim": 16,
    r".*head_(dim|size)|d_kv|d_head|kv_channels": 16,
    r".*(intermediate|ffn|ff|mlp|inner)(_hidden)?(_size|_dim)?(_mlp)?|dff": 32,
    r".*hidden_(size|dim).*|d_model|n_embd|.*embed(ding)?_(dim|size)|d_embed|emb_dim": 64,
    r"projection_dim|.*output_dim|.*lora_rank": 64,
    r"(num|n|moe_num)_((local|routed)_)?experts": 4,
    r"num_experts_per_tok(en)?|moe_topk|moe_k|top_k_experts": 2,
    r"n_group|topk_group|first_k_dense_replace|num_dense_layers|moe_layer_start_index": 1,
    r"max_position_embeddings|n_positions|max_seq_len": 256,
    r"(mamba_)?(d_state|state_size|chunk_size)": 16,
    r"(mamba_)?n_groups": 1,
    r"num_kv_shared_layers": 0,
    r"base_channels|lru_width|codebook_dim|encoder_hash_byte_group_vocab": 64,
    r"num_filters": 2,
}
# Fields that some default configs leave as None, though their models need a value.
_NEEDED: dict[str, Any] = {
    "num_key_value_heads": 4,
    "head_dim": 16,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 32,
    "vocabulary_map": {"<image>": 100},
}
_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 32}
_SECTIONS = {"rope_parameters": {"rope_theta": 1e4, "mrope_section": [3, 3, 2]}}
_HYBRID = {**_MAMBA, "layer_types": ["mamba", "attention"]}
# What the patterns cannot know, by model type: sizes that must agree in some other way.
_EXCEPTIONS: dict[str, dict[str, Any]] = {
    "bamba": _MAMBA,
    "falcon_h1": {**_MAMBA, "mamba_d_ssm": 128},
    "granitemoehybrid": _HYBRID,
    "mamba2": {"head_dim": 32},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "reformer": {"is_decoder": True, "axial_pos_embds_dim": [32, 32], "axial_pos_shape": [16, 16]},
    "dbrx": {"attn_config": {"kv_n_heads": 4, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse"]},
    "ernie4_5_vl_moe_text": {"moe_intermediate_size": [32, 16], **_SECTIONS},
    "qwen4_exp_text": {
        **{"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 16},
        **{"indexer_budget": 8, "indexer_compress_ratio": 2},
    },
    **dict.fromkeys(("qwen2_vl_text", "qwen2_5_vl_text", "qwen2_5_omni_text"), _SECTIONS),
    **dict.fromkeys(("glm4v_text", "glm_ocr_text", "paddleocr_vl_text"), _SECTIONS),
    "florence_vision": {"embed_dim": [32] * 4, "num_heads": [4] * 4, "num_groups": [4] * 4},
}


def architectures() -> dict[str, str]:
    """The name of each causal, sequence-to-sequence and image-text class, and its model type."""
    tables = (
        modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    )
    return dict(sorted({name: kind for table in tables for kind, name in table.items()}.items()))


def _shrunk(fields: dict[str, Any], depth: int | None) -> dict[str, Any]:
    depths = {v for k, v in fields.items() if _DEPTH.fullmatch(str(k)) and isinstance(v, int)}

    def shrink(name: str, value: Any) -> Any:
        if name == "per_layer_config" and value and depth:
            return {
                layer: _shrunk(own, depth) for layer, own in value.items() if int(layer) < depth
            }
        if name == "mrope_section" and value:
            return [2, 2, 4] if len(value) == 3 else value  # Half of a head.
        if value is None:
            return _NEEDED.get(name)
        if isinstance(value, dict):
            return _shrunk(value, depth)
        if (
            isinstance(value, list | tuple)
            and depth
            and len(value) in depths
            and len(value) > depth
        ):
            # One entry for each layer. Each kind of layer should still occur.
            kinds = [kind for at, kind in enumerate(value) if kind not in value[:at]]
            return (kinds + list(value))[:depth] if len(kinds) < 5 else value[:depth]
        if type(value) is not int:
            return value
        if name.endswith(("token_id", "token_index")):
            return value if value < VOCABULARY else VOCABULARY - 1 - value % 32
        if _DEPTH.fullmatch(name):
            return min(value, depth or value)
        sizes = (size for pattern, size in _SIZES.items() if re.fullmatch(pattern, name))
        return min(value, next(sizes, value))

    small = {name: shrink(str(name), value) for name, value in fields.items()}
    if "qk_rope_head_dim" in small and small.get("head_dim"):
        small["head_dim"] = small["qk_rope_head_dim"]
    return small | _EXCEPTIONS.get(fields.get("model_type", ""), {})


def small_models(name: str) -> Iterator[Any]:
    """Ever deeper tries, since some architectures need their pattern of layers in full."""
    model_cls = getattr(transformers, name)
    config_cls = model_cls.config_class or transformers.CONFIG_MAPPING[architectures()[name]]
    fields = config_cls().to_dict()
    failure: Exception | None = None
    for depth in (2, 4, None):
        try:
            config = config_cls.from_dict(_shrunk(fields, depth))
            with torch.device("meta"):
                size = model_cls._from_config(config, dtype=torch.float32).num_parameters()
            if size > MOST_PARAMETERS:
                raise ValueError(f"it still has {size} parameters")
            torch.manual_seed(0)
            model = model_cls._from_config(config, dtype=torch.float32).eval()
        except Exception as error:
            failure = failure or error
            continue
        # Ones and zeros would hide a narrowed dtype, or a tensor in another's place. Zaya
        # marks an expert with -1, which from_pretrained writes over whatever is stored there.
        for tensor in model.state_dict().values():
            if tensor.is_floating_point():
                tensor.add_(torch.rand_like(tensor) * (tensor != -1), alpha=0.02)
        yield model
    if failure:
        raise failure
