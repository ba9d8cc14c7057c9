"""Generates with a patched model, then takes LoRA steps on the routes that the generation took.

python python/examples/train_on_routes.py [MODEL]
"""

import sys
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from moe_router.transformers import patch, record, replay

PROMPTS = ["The capital of France is", "A mixture-of-experts layer sends each token to"]
IGNORED = -100  # the label that transformers' loss skips


def main(name: str = "ibm-granite/granite-3.1-1b-a400m-instruct") -> None:
    torch.manual_seed(0)
    model: Any = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    patch(model)
    model = get_peft_model(model, LoraConfig(target_modules=["q_proj", "v_proj"]))
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 3e-4)

    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    prompts = tokenizer(PROMPTS, padding=True, return_tensors="pt")
    with record(model) as routes:
        tokens = model.generate(**prompts, do_sample=True, max_new_tokens=12)
    # With an engine: routes = Routes.from_engine(model, its_routed_experts, mask, token_ids=tokens)

    length = prompts.input_ids.shape[1]
    is_end = torch.isin(tokens[:, length:], torch.tensor(model.generation_config.eos_token_id))
    mask = torch.cat([prompts.attention_mask, is_end.cumsum(1) == is_end], 1)  # to the first end
    positions = (mask.cumsum(1) - 1).clamp(min=0)  # as generate counts them
    labels = tokens.masked_fill(mask == 0, IGNORED)
    labels[:, :length] = IGNORED

    model.train()
    for step in range(3):
        with replay(model, routes) as drift:
            loss = model(tokens, attention_mask=mask, position_ids=positions, labels=labels).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss.item():.4f}, {drift.rate:.1%} of the tokens have drifted")


if __name__ == "__main__":
    main(*sys.argv[1:])
