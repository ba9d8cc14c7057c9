# Mixtral-8x7B. Hidden size 4096.
routing:
  num_experts: 8
  top_k: 2
  scoring_func: softmax
  renormalize: true
