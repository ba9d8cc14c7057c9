"""Made the models.pickle of each release's folder. Run it there, with that release's package."""

import pickle

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from moe_router.transformers import Patch, patch

SIZES = dict.fromkeys(["hidden_size", "vocab_size"], 8) | dict.fromkeys(
    ["num_hidden_layers", "num_attention_heads", "num_key_value_heads"], 1
)
SIZES |= dict.fromkeys(["intermediate_size", "moe_intermediate_size", "head_dim"], 4)
SIZES |= {"num_experts": 4, "num_experts_per_tok": 2, "initializer_range": 0.5}
SIZES |= dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 0)
FAMILIES = {"afmoe": {"num_dense_layers": 0}, "ernie4_5_moe": {"moe_layer_start_index": 0}}
settings = {"exact_gate": True} if "gates_taken" in Patch.__annotations__ else {}

torch.manual_seed(0)
tokens, stored = torch.arange(8)[None], []
for family, keys in FAMILIES.items():
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SIZES, **keys))
    for weight in model.eval().requires_grad_(False).parameters():
        weight.normal_(std=0.5)
    stored.append((model, patch(model, **settings), tokens, model(tokens).logits))
with open("models.pickle", "wb") as file:
    pickle.dump(stored, file, protocol=4)
