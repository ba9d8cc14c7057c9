"""Generates from a model folder with SGLang's offline engine, and writes the result as JSON.

serve_sglang.py MODEL RESULT [--routes] [ENGINE_OPTION=JSON ...]
"""

import json
import sys
from pathlib import Path

import sglang
from sglang.srt.state_capturer import base

# SGLang page-locks its buffer of routes through CUDA, even on a CPU. Its workers import this too.
allocate = base.ALLOC_MEMORY_FUNCS["cpu"]
base.ALLOC_MEMORY_FUNCS["cpu"] = lambda *sizes, **options: allocate(
    *sizes, **options | {"pin_memory": False}
)

if __name__ == "__main__":
    model, result = sys.argv[1:3]
    prompts, with_routes = [list(range(5, 25)), [200, 13, 77]], "--routes" in sys.argv
    options = {"dtype": "float32", "attention_backend": "torch_native"}
    for name, _, value in (each.partition("=") for each in sys.argv[3:] if "=" in each):
        options[name] = json.loads(value)
    engine = sglang.Engine(
        model_path=model,
        device="cpu",
        host="127.0.0.1",
        skip_tokenizer_init=True,
        disable_overlap_schedule=True,
        max_total_tokens=512,
        log_level="info",
        enable_return_routed_experts=with_routes,
        **options,
    )
    outputs = engine.generate(
        input_ids=prompts,
        sampling_params={"temperature": 0, "max_new_tokens": 16, "ignore_eos": True},
        return_logprob=True,
        logprob_start_len=0,
        return_routed_experts=with_routes,
    )
    steps = [step for output in outputs for step in output["meta_info"]["output_token_logprobs"]]
    first = outputs[0]["meta_info"]
    scored = first["input_token_logprobs"][1:] + first["output_token_logprobs"]
    generated = {
        "sequence": prompts[0] + outputs[0]["output_ids"],
        "sequence_logprobs": [step[0] for step in scored],
        "logprobs": [step[0] for step in steps],
        "tokens": [step[1] for step in steps],
        "sequences": [a + b["output_ids"] for a, b in zip(prompts, outputs, strict=True)],
        "routes": [output["meta_info"].get("routed_experts") for output in outputs],
    }
    Path(result).write_text(json.dumps(generated))
    engine.shutdown()
