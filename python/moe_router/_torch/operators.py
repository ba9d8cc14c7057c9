"""torch.ops.moe_router.call and call_out, for calls that torch traces or differentiates.

Saved graphs hold these schemas. They never change, because the operation, its tensors and its
options all go by name. `settings` is a resolved config as JSON, and names are joined by commas.
An option that is no integer comes last in `option_names`, as name=value.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from moe_router import _imports, _open, _torch
from moe_router._errors import InvalidArgumentError, UnsupportedError
from moe_router._torch import count_operators, gradients, private, released, shapes
from moe_router._torch.call import Call, unpack

_ARGUMENTS = (
    "str operation, str settings, str input_names, Tensor[] inputs, "
    "str option_names, int[] options, str output_names"
)

_library = torch.library.Library("moe_router", "DEF")
# torch would take the operators away at exit, under daemon threads and later exit functions.
for _reference in weakref.getweakrefs(_library):
    if isinstance(_reference.__callback__, weakref.finalize):
        _reference.__callback__.atexit = False


def _run(call: Call, inputs: Sequence[torch.Tensor], buffers: Sequence[object]) -> list[Any]:
    if not inputs:
        raise InvalidArgumentError(f"{call.operation} was given no tensor")
    router = _open.router_of_graphs(call.settings, inputs[0].device.index)
    named = call.name_inputs(inputs), call.options, call.name_outputs(buffers)
    return list(router.call(call.operation, *named))


def _real_call(*arguments: Any) -> list[torch.Tensor]:
    call, inputs = unpack(*arguments)
    return _run(call, inputs, [None] * len(call.outputs))


def _real_call_out(*arguments: Any) -> None:
    _run(*unpack(*arguments[:-1]), arguments[-1])


def _fake_call(*arguments: Any) -> list[torch.Tensor]:
    call, inputs = unpack(*arguments)
    shapes.check(call, inputs)
    return shapes.outputs(call, inputs)


def _fake_call_out(*arguments: Any) -> None:
    shapes.check(*unpack(*arguments[:-1]), arguments[-1])


def _differentiated(tensors: Sequence[torch.Tensor]) -> bool:
    if private.dual_level() >= 0 and any(
        forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors
    ):
        raise UnsupportedError(
            "moe_router has no gradient in forward mode (jvp, jacfwd, hessian); use reverse mode"
        )
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def _below_autograd(operator: Any, keys: private.DispatchKeySet, arguments: Sequence[Any]) -> Any:
    with private.below_autograd():
        return operator.redispatch(keys & private.AFTER_AUTOGRAD, *arguments)


# torch.library.register_autograd would not do: backward may need outputs that nobody asked for.
def _autograd_call(keys: private.DispatchKeySet, *arguments: Any) -> Any:
    call, inputs = unpack(*arguments)
    if _differentiated(inputs):
        return gradients.run(call, inputs)
    return _below_autograd(torch.ops.moe_router.call.default, keys, arguments)


def _autograd_call_out(keys: private.DispatchKeySet, *arguments: Any) -> None:
    (_, inputs), buffers = unpack(*arguments[:-1]), arguments[-1]
    if _differentiated([*inputs, *buffers]):
        raise UnsupportedError(
            "out= has no gradient, but a tensor requires one: leave it out, or use torch.no_grad()"
        )
    _below_autograd(torch.ops.moe_router.call_out.default, keys, arguments)
    torch.autograd.graph.increment_version(buffers)


def _vmap_call(info: Any, in_dims: Sequence[Any], *arguments: Any) -> tuple[Any, list[int]]:
    """One call for each sample, since any tensor may differ between them."""
    call, inputs = unpack(*arguments)
    dims = next(dims for dims, given in zip(in_dims, arguments, strict=True) if given is inputs)
    if info.batch_size == 0:
        raise UnsupportedError("moe_router can't be mapped over a dimension of size 0")
    samples = [
        call.run([t if d is None else t.select(d, at) for t, d in zip(inputs, dims, strict=True)])
        for at in range(info.batch_size)
    ]
    return [torch.stack(output) for output in zip(*samples, strict=True)], [0] * len(call.outputs)


def _vmap_call_out(*_arguments: Any) -> None:
    raise UnsupportedError("moe_router can't write to out= under vmap: use what the call returns")


def _refuse_batched_gradients(*_arguments: Any) -> None:
    raise UnsupportedError(
        "moe_router's permute and combine can't take is_grads_batched or vectorize=True: use "
        "torch.func.vmap or torch.func.jacrev"
    )


def _define(
    schema: str,
    real: Callable[..., object],
    fake: Callable[..., object],
    autograd: Callable[..., object],
    vmap: Callable[..., object],
) -> None:
    tags = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_fixed_stride_order)
    name = _library.define(schema, tags=tags)
    _library.impl(name, real, "CompositeExplicitAutograd")
    _library.impl(name, autograd, "Autograd", with_keyset=True)
    torch.library.register_fake(f"moe_router::{name}", fake, lib=_library)
    torch.library.register_vmap(f"moe_router::{name}", vmap, lib=_library)


_define(f"call({_ARGUMENTS}) -> Tensor[]", _real_call, _fake_call, _autograd_call, _vmap_call)
_define(
    f"call_out({_ARGUMENTS}, Tensor(a!)[] outputs) -> ()",
    _real_call_out,
    _fake_call_out,
    _autograd_call_out,
    _vmap_call_out,
)
_library.impl("call", _refuse_batched_gradients, "Batched")
count_operators.define(_library)
released.define(_library)

_torch.is_compiling = torch.compiler.is_dynamo_compiling
_imports.import_after(private.LOWERING_MODULE, "moe_router._torch.inductor")
