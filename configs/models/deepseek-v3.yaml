# DeepSeek-V3 and R1. Hidden size 7168.
routing:
  num_experts: 256
  top_k: 8
  scoring_func: sigmoid
  renormalize: true
  use_correction_bias: true
  routed_scaling_factor: 2.5
  num_expert_group: 8
  topk_group: 4
  group_score: top2_sum
