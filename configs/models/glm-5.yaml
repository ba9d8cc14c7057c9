# GLM-5. Hidden size 6144.
routing:
  num_experts: 256
  top_k: 8
  scoring_func: sigmoid
  renormalize: true
  use_correction_bias: true
  routed_scaling_factor: 2.5
