# Nemotron-3-Super. Hidden size 4096.
routing:
  num_experts: 512
  top_k: 22
  scoring_func: sigmoid
  renormalize: true
  use_correction_bias: true
  routed_scaling_factor: 5.0
