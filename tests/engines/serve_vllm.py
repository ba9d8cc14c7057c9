"""Starts `vllm serve` on loopback, asks for one completion, and writes the result as JSON.

serve_vllm.py MODEL RESULT [VLLM_OPTION ...]
"""

import json
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

PROMPT = [(7 * at * at + 3) % 256 for at in range(48)]
opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def complete():
    asked = {
        "prompt": PROMPT,
        "max_tokens": 16,
        "temperature": 0,
        "ignore_eos": True,
        "logprobs": 0,
        "prompt_logprobs": 0,
        "return_token_ids": True,
    }
    request = urllib.request.Request(
        "http://127.0.0.1:8000/v1/completions",
        json.dumps(asked).encode(),
        {"Content-Type": "application/json"},
    )
    (choice,) = json.load(opener.open(request))["choices"]
    scored = [next(iter(each.values()))["logprob"] for each in choice["prompt_logprobs"][1:]]
    return {
        "sequence": PROMPT + choice["token_ids"],
        "sequence_logprobs": scored + choice["logprobs"]["token_logprobs"],
    }


def is_up():
    try:
        return opener.open("http://127.0.0.1:8000/health").status == 200
    except OSError:
        return False


if __name__ == "__main__":
    model, result, *options = sys.argv[1:]
    command = [Path(sys.executable).with_name("vllm"), "serve", model, "--host=127.0.0.1"]
    command += ["--kv-cache-memory-bytes=64M", "--gpu-memory-utilization=0.05", *options]
    with subprocess.Popen(command) as server:
        try:
            while not is_up():
                if server.poll() is not None:
                    sys.exit("vllm serve stopped at start-up")
                time.sleep(0.2)
            Path(result).write_text(json.dumps(complete()))
        finally:
            server.terminate()
