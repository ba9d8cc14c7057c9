{
	"backend": ["cpu_generic"], "threads": 2, "exact_gate": true,
	"plugin_dirs": ["\/opt\/caf\u00e9"], "backend_options": {"max_isa": "avx2"},
	"uses": ["gate_in_place", "hidden_states", "plan"], "layer": null,
	"routing": {
		"num_experts":64, "top_k":6, "scoring_func":"sigmoid", "renormalize":true,
		"use_correction_bias": true, "bias_target": "logits", "routed_scaling_factor": 2.5E0,
		"num_fused_shared_experts": 2, "shared_weight_func": "joint"
	}
}
