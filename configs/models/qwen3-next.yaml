# Qwen3-Next. Hidden size 2048.
routing:
  num_experts: 512
  top_k: 10
  scoring_func: softmax
  renormalize: true
