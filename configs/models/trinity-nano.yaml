# Trinity-Nano. Hidden size 1024.
routing:
  num_experts: 128
  top_k: 8
  scoring_func: sigmoid
  renormalize: true
  use_correction_bias: true
  routed_scaling_factor: 2.826
