"""Generates from a model folder with SGLang, and writes each sequence with its routes as JSON."""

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
    model, result = sys.argv[1:]
    engine = sglang.Engine(
        model_path=model,
        device="cpu",
        host="127.0.0.1",
        dtype="float32",
        attention_backend="torch_native",
        skip_tokenizer_init=True,
        disable_overlap_schedule=True,
        max_total_tokens=512,
        enable_return_routed_experts=True,
    )
    prompts = [list(range(5, 25)), [200, 13, 77]]
    outputs = engine.generate(
        input_ids=prompts,
        sampling_params={"temperature": 0, "max_new_tokens": 16, "ignore_eos": True},
        return_logprob=True,
        return_routed_experts=True,
    )
    sequences = [
        {
            "tokens": prompt + output["output_ids"],
            "logprobs": [step[0] for step in output["meta_info"]["output_token_logprobs"]],
            "routed_experts": output["meta_info"]["routed_experts"],
        }
        for prompt, output in zip(prompts, outputs, strict=True)
    ]
    Path(result).write_text(json.dumps(sequences))
    engine.shutdown()
