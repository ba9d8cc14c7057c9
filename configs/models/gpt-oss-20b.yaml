# gpt-oss-20b. Hidden size 2880.
# Its gate has a bias, which is the gate_bias tensor and not a correction bias.
routing:
  num_experts: 32
  top_k: 4
  scoring_func: softmax
  renormalize: true
