# MiniMax-M2 and M2.5. Hidden size 3072.
routing:
  num_experts: 256
  top_k: 8
  scoring_func: sigmoid
  renormalize: true
  use_correction_bias: true
