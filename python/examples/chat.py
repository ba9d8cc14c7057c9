"""Chats with a Mixture-of-Experts model on a CPU. An empty line ends it.

python python/examples/chat.py [MODEL]
"""

import sys
import time
from typing import Any

from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

from moe_router.transformers import patch

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"  # a download of 2.7 GB


def main(name: str = GRANITE) -> None:
    tokenizer: Any = AutoTokenizer.from_pretrained(name, clean_up_tokenization_spaces=False)
    # Naming the implementation here keeps a quantized checkpoint packed.
    model: Any = AutoModelForCausalLM.from_pretrained(name, experts_implementation="moe_router")
    patch(model)

    streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    messages = []
    while question := ask():
        messages.append({"role": "user", "content": question})
        prompt = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"
        )
        start = time.perf_counter()
        tokens = model.generate(**prompt, max_new_tokens=400, streamer=streamer)
        answer = tokens[0, prompt["input_ids"].shape[1] :]
        print(f"[{len(answer) / (time.perf_counter() - start):.1f} tokens a second]")
        text = tokenizer.decode(answer, skip_special_tokens=True)
        messages.append({"role": "assistant", "content": text})


def ask() -> str:
    try:
        return input("> ").strip()
    except (EOFError, KeyboardInterrupt):
        return ""


if __name__ == "__main__":
    main(*sys.argv[1:])
