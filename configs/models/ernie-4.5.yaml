# ERNIE-4.5-21B. Hidden size 2560.
routing:
  num_experts: 64
  top_k: 6
  scoring_func: softmax
  renormalize: true
  use_correction_bias: true
