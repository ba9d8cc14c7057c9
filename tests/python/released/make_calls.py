"""Made layer.pt2 and objects.pickle in 0.2.0/. Run it there, with that release's package."""

import pickle

import torch

import moe_router

assert moe_router.__version__ == "0.2.0"
assert not hasattr(moe_router, "Projection"), "this is a later release"
torch.manual_seed(0)
routing = {"num_experts": 8, "top_k": 2, "scoring_func": "softmax", "renormalize": True}
router = moe_router.Router(routing=routing, exact_gate=True)
weight, hidden, padding = torch.randn(8, 6), torch.randn(5, 6), torch.arange(5) == 3
gate, numpy_gate = router.prepare_gate(weight), router.prepare_gate(weight.numpy())


class Layer(torch.nn.Module):
    def forward(self, hidden, weight, padding, load):
        weights, ids = router.route(
            hidden_states=hidden, gate=gate, padding_mask=padding, expert_load=load
        )
        logits = router.logits(hidden, gate_weight=weight)
        written = router.route(logits, out=(torch.empty_like(weights), torch.empty_like(ids)))
        plan = router.plan(ids, 4, empty_slots="first")
        output = router.combine(2 * router.permute(hidden, plan), weights, plan)
        return weights, ids, logits, *written, *plan, output


inputs = hidden, weight, padding, torch.zeros(8, dtype=torch.int32)
program = torch.export.export(Layer(), inputs)
for node in program.graph.nodes:
    node.meta.pop("stack_trace", None)
torch.export.save(program, "layer.pt2")
with open("objects.pickle", "wb") as file:
    pickle.dump((router, gate, numpy_gate, inputs[:3], Layer()(*inputs)), file, protocol=4)
