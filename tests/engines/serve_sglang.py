"""Generates from a model folder with SGLang's offline engine, and writes the result as JSON."""

import json
import sys
from pathlib import Path

import sglang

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
        log_level="info",
    )
    outputs = engine.generate(
        input_ids=[list(range(5, 25)), [200, 13, 77]],
        sampling_params={"temperature": 0, "max_new_tokens": 16, "ignore_eos": True},
        return_logprob=True,
    )
    steps = [step for output in outputs for step in output["meta_info"]["output_token_logprobs"]]
    Path(result).write_text(
        json.dumps({"logprobs": [step[0] for step in steps], "tokens": [step[1] for step in steps]})
    )
    engine.shutdown()
