"""Has Inductor's generated code call the binding, on buffers that Inductor allocates.

torch's dispatcher would cost several times what routing one token does. Inductor's cache keeps
generated code, so `bind` and the arguments of what it returns are as fixed as the schemas.
"""

import hashlib
import operator
import urllib.parse
from collections.abc import Callable, Sequence
from typing import Any

import torch

from moe_router import _open
from moe_router._torch import private
from moe_router._torch.call import unpack

_inductor = private.Inductor()
_CALL = torch.ops.moe_router.call.default
_CALL_OUT = torch.ops.moe_router.call_out.default


def bind(settings: str, index: int | None) -> Callable[..., object]:
    return _open.router_of_graphs(settings, index).call


def bind_to_inputs(settings: str) -> Callable[..., object]:
    """As `bind`, for whichever GPU each call's tensors are on."""

    def call(operation: str, inputs: dict[str, Any], *others: Any) -> object:
        index = next(iter(inputs.values())).device.index
        return _open.router_of_graphs(settings, index).call(operation, inputs, *others)

    return call


class _DirectCall(_inductor.FallbackKernel):  # type: ignore[misc, name-defined]
    """To the scheduler this is call_out. Only the line that it generates differs."""

    def codegen(self, wrapper: Any) -> None:
        references = [tensor.codegen_reference() for tensor in self.inputs]
        arguments, _ = self.unflatten_args(references, self.constant_args)
        (call, inputs), outputs = unpack(*arguments[:-1]), arguments[-1]
        # Under compile_on_one_rank the cache gives one GPU's code to the others.
        indexed = getattr(self.get_device(), "index", None) is not None
        bound = ("bind_to_inputs({!r})" if indexed else "bind({!r}, None)").format(call.settings)
        name = f"moe_router_{hashlib.sha256(bound.encode()).hexdigest()[:16]}"
        wrapper.add_import_once(f"import {__name__}")
        wrapper.add_import_once(f"{name} = {__name__}.{bound}")
        wrapper.writeline(
            f"{name}({call.operation!r}, {_dict_of(call.name_inputs(inputs))}, {call.options!r}, "
            f"{_dict_of(call.name_outputs(outputs))})"
        )


def _dict_of(references: dict[str, str]) -> str:
    return "{" + ", ".join(f"{name!r}: {code}" for name, code in references.items()) + "}"


def _generates_python() -> bool:
    return not (_inductor.V.graph.cpp_wrapper or getattr(_inductor.V.graph, "fx_wrapper", False))


def _for_cpp(operation: str, settings: str, *others: Any) -> tuple[Any, ...]:
    """Inductor puts a string into C++ source as it is, quotes and all."""
    return operation, urllib.parse.quote(settings), *others


def _lower_call_out(*arguments: Any) -> None:
    if _generates_python():
        _DirectCall.create(_CALL_OUT, *arguments)
    else:
        _inductor.FallbackKernel.create(_CALL_OUT, *_for_cpp(*arguments))


def _lower_call(*arguments: Any) -> Sequence[Any]:
    if not _generates_python():
        fallback = _inductor.fallback_handler(_CALL, add_to_fallback_set=False)
        return list(fallback(*_for_cpp(*arguments)))
    call, _ = unpack(*arguments)
    node = _inductor.V.graph.current_node
    outputs = {
        name: _allocate(example, zeroed=call.is_counts(name))
        for name, example in call.name_outputs(node.meta["val"]).items()
    }
    written = dict(outputs)
    # Each output of a plan is optional, and at decode a buffer costs more than filling it.
    if call.operation == "plan" and all(user.target is operator.getitem for user in node.users):
        read = {call.outputs[user.args[1]] for user in node.users}  # type: ignore[index]
        written = {name: outputs[name] for name in outputs if name in read} or written
    _DirectCall.create(_CALL_OUT, *arguments[:-1], ",".join(written), list(written.values()))
    return list(outputs.values())


def _allocate(example: torch.Tensor, zeroed: bool) -> Any:
    shape = _inductor.convert_shape(example.shape)
    if not zeroed:
        return _inductor.empty_strided(shape, None, dtype=example.dtype, device=example.device)
    zeros = _inductor.full(shape, 0, dtype=example.dtype, device=example.device)
    zeros.realize()
    return zeros


_inductor.register_lowering(_CALL, type_promotion_kind=None)(_lower_call)
_inductor.register_lowering(_CALL_OUT, type_promotion_kind=None)(_lower_call_out)
