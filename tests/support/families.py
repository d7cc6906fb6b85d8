"""Tiny models of transformers' families."""

import torch
import transformers

from fusing import seeded
from helpers import DEVICE, values

SIZES = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1, "intermediate_size": 16, "vocab_size": 50}
FAMILIES = {
    "deberta-v2": {**SIZES, "relative_attention": True, "pos_att_type": ["p2c", "c2p"], "max_position_embeddings": 16},
    "mpnet": SIZES,
    "bert": SIZES,
    "gpt2": {"n_embd": 16, "n_head": 2, "n_layer": 1, "vocab_size": 50, "use_cache": False},
    "t5": {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_heads": 2, "num_layers": 1, "vocab_size": 50, "use_cache": False},
    "llama": {**SIZES, "num_key_value_heads": 1, "attention_dropout": 0.1, "use_cache": False},
    "wavlm": {
        **SIZES,
        "conv_dim": (8,),
        "conv_stride": (2,),
        "conv_kernel": (2,),
        "num_conv_pos_embedding_groups": 2,
        "num_conv_pos_embeddings": 4,
        "layerdrop": 0.0,
        "mask_time_prob": 0.0,
    },
}


def family(name, implementation="eager", **changed):
    config = transformers.AutoConfig.for_model(name, **FAMILIES[name] | changed)
    return seeded(transformers.AutoModel.from_config, config, attn_implementation=implementation)


def call(model, *, output_attentions=False, length=11):
    kind = model.config.model_type
    input = values(2, 2 * length) if kind == "wavlm" else torch.arange(3, 3 + 2 * length, device=DEVICE).view(2, length)
    mask = torch.ones_like(input, dtype=torch.long)
    mask[1, -4:] = 0
    more = {"decoder_input_ids": input[:, :5]} if kind == "t5" else {}
    result = model(input, attention_mask=mask, output_attentions=output_attentions, **more)
    return result.last_hidden_state, [each for name, each in result.items() if name.endswith("attentions")]
