# GLM-4.7-Flash. Hidden size 2048.
routing:
  num_experts: 64
  top_k: 4
  scoring_func: sigmoid
  renormalize: true
  use_correction_bias: true
  routed_scaling_factor: 1.8
