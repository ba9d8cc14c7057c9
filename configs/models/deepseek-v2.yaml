# DeepSeek-V2. Hidden size 5120.
routing:
  num_experts: 160
  top_k: 6
  scoring_func: softmax
  renormalize: false
  routed_scaling_factor: 16.0
  num_expert_group: 8
  topk_group: 3
  group_score: max
