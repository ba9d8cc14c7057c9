"""Joins each operation's gradient to autograd."""

from collections.abc import Sequence
from typing import Any

import torch

from moe_router._errors import UnsupportedError
from moe_router._torch import private
from moe_router._torch.call import Call
from moe_router._torch.dispatch_gradients import Combine, Permute
from moe_router._torch.route_gradients import Logits, Route
from moe_router._torch.rule import Rule

_RULES: dict[str, Rule] = {
    "route": Route(),
    "logits": Logits(),
    "permute": Permute(),
    "combine": Combine(),
}


def run(call: Call, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """For the operator's autograd kernel, which torch.func enters once for each of its levels."""
    rule = _RULES.get(call.operation)
    if rule is None:
        needing = [
            name for name, tensor in call.name_inputs(inputs).items() if tensor.requires_grad
        ]
        raise UnsupportedError(
            f"moe_router's {call.operation} has no gradient, but {', '.join(needing)} requires "
            "one. For inference use torch.no_grad(). To train, run your own experts between "
            "permute and combine, which have gradients"
        )
    with private.allowing_single_level_functions():
        outputs = _Differentiated.apply(rule.extend(call), *inputs)  # type: ignore[attr-defined]
    return list(outputs[: len(call.outputs)])


class _Differentiated(private.SingleLevelFunction):
    @staticmethod
    def forward(ctx: Any, call: Call, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        # A function's forward runs with autograd off, but torch.func's outer levels must see it.
        nested = private.is_under_torch_func()
        with (
            torch.set_grad_enabled(nested),
            private.set_forward_grad_enabled(nested),
            private.below_autograd(),
        ):
            outputs = call.run(inputs)
        given = call.name_inputs(inputs)
        saved = _RULES[call.operation].save(call, given | call.name_outputs(outputs))
        ctx.call, ctx.saved_names = call, tuple(saved)
        ctx.kinds = {name: (tensor.shape, tensor.dtype) for name, tensor in given.items()}
        ctx.save_for_backward(*saved.values())
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *of_outputs: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        call = ctx.call
        saved = dict(zip(ctx.saved_names, ctx.saved_tensors, strict=True))
        incoming = {k: g for k, g in call.name_outputs(of_outputs).items() if g is not None}
        wanted = {k for k, needed in call.name_inputs(ctx.needs_input_grad[1:]).items() if needed}
        # The formulas are in f32, also if backward is called under autocast.
        with private.without_autocast():
            found = (
                _RULES[call.operation].backward(call, saved, incoming, wanted) if incoming else {}
            )
        return None, *(
            found[name].reshape(shape).to(dtype) if name in wanted and name in found else None
            for name, (shape, dtype) in ctx.kinds.items()
        )
