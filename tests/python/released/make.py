"""Made the samples in this folder. Run it here, with the Python package of release 0.1.0."""

import pickle

import torch

import moe_router

assert not hasattr(moe_router, "Plan"), "this is a later release"
torch.manual_seed(0)
routing = {"num_experts": 8, "top_k": 2, "scoring_func": "sigmoid", "renormalize": True}
router = moe_router.Router(routing={**routing, "use_correction_bias": True})
# Small whole numbers, whose products every CPU sums to the same logits.
weight, hidden = torch.randint(-2, 3, (8, 6)) / 4, torch.randint(-2, 3, (5, 6)) / 2
bias = 0.1 * torch.randn(8)
gate, numpy_gate = router.prepare_gate(weight), router.prepare_gate(weight.numpy())


class Layer(torch.nn.Module):
    def forward(self, hidden, weight, bias, load):
        given = {"hidden_states": hidden, "correction_bias": bias}
        prepared = router.route(gate=gate, expert_load=load, emit="logits", **given)
        in_call = router.route(gate_weight=weight, ids_dtype=torch.int64, **given)
        grouped = moe_router.grouped_topk(prepared[2], 2, 1, 2, True, 2.5, bias, 1)
        return *prepared, *in_call, *grouped


inputs = hidden, weight, bias, torch.zeros(8, dtype=torch.int32)
shapes = {0: torch.export.Dim("tokens")}, None, None, None
program = torch.export.export(Layer(), inputs, dynamic_shapes=shapes)
for node in program.graph.nodes:
    node.meta.pop("stack_trace", None)
torch.export.save(program, "layer.pt2")
with open("objects.pickle", "wb") as file:
    pickle.dump((router, gate, numpy_gate, inputs[:3], Layer()(*inputs)), file, protocol=4)
