# Qwen1.5-MoE. Hidden size 2048.
routing:
  num_experts: 60
  top_k: 4
  scoring_func: softmax
  renormalize: false
