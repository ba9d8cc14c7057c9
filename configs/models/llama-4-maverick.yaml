# Llama-4-Maverick. Hidden size 5120.
routing:
  num_experts: 128
  top_k: 1
  scoring_func: sigmoid
  renormalize: false
