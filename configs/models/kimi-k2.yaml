# Kimi-K2 and K2.6. Hidden size 7168.
routing:
  num_experts: 384
  top_k: 8
  scoring_func: sigmoid
  renormalize: true
  use_correction_bias: true
  routed_scaling_factor: 2.827
