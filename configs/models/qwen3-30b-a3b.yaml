# Qwen3-30B-A3B. Hidden size 2048.
routing:
  num_experts: 128
  top_k: 8
  scoring_func: softmax
  renormalize: true
