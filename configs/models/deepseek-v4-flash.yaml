# DeepSeek-V4-Flash. Hidden size 4096.
# Its first layers take their ids from a table: pass token_ids and token_to_experts there.
routing:
  num_experts: 256
  top_k: 6
  scoring_func: sqrtsoftplus
  renormalize: true
  use_correction_bias: true
  routed_scaling_factor: 1.5
