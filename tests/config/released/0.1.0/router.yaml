# Every key of release 0.1.0 but `model` and `layer`. described.json is what that release made of it.
x-groups: &groups {num_expert_group: 8, topk_group: 4, group_score: top2_sum}
device: cpu
backend: [cpu_amx, cpu_generic]
plugin_dirs: /opt/routers
threads: 2
backend_options: {max_isa: avx2}
uses: [hidden_states, padding_mask, logical_to_physical, packed, i64_ids]
routing:
  <<: *groups
  num_experts: 256
  top_k: "8"
  scoring_func: Sigmoid
  renormalize: yes
  renormalize_epsilon: 1e-6
  use_correction_bias: true
  routed_scaling_factor: 2.827
  logit_softcap: 30
  num_fused_shared_experts: 1
  shared_expert_weight: 0.4
  num_physical_experts: 288
  replica_choice: row_hash
  padding_id: 0
