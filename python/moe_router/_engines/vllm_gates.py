"""Puts the exact gate in the place of vLLM's GateLinear, which it lets a plugin replace."""

from collections.abc import Iterator
from typing import Any

import torch

from moe_router._engines import gates
from moe_router._engines import vllm_release as release
from moe_router._engines.hooking import features_off, optional
from moe_router._engines.routers import Routers
from moe_router._router import Router

_FEATURE = "the exact gate"


def install(routers: Routers) -> None:
    native = optional(_FEATURE, f"{release.MOE}.router.gate_linear:GateLinear")
    replacements = optional(_FEATURE, "vllm.model_executor.custom_op:op_registry_oot")
    if native is None or replacements is None:
        return
    if native.__name__ in replacements:
        features_off[_FEATURE] = f"{replacements[native.__name__]} has replaced GateLinear"
        return

    class ExactGateLinear(native):  # type: ignore[misc, valid-type]
        __qualname__ = "ExactGateLinear"
        # Or vLLM's CPU build would pack the weight for its own kernel, and free it.
        _cpu_skip_gemm_dispatch = True

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs)
            self._moe_gate = gates.decide_gate(routers, release.platform.device_type, self)

        def forward(self, x: torch.Tensor) -> Any:
            if isinstance(self._moe_gate, str):
                return super().forward(x)
            added, returned = (None, self.bias) if self.skip_bias_add else (self.bias, None)
            logits = self._moe_gate.logits(x, gate_weight=self.weight, gate_bias=added)
            if self.out_dtype not in (None, torch.float32):
                logits = logits.to(self.out_dtype)
            return (logits, returned) if self.return_bias else logits

    globals()["ExactGateLinear"] = ExactGateLinear  # vLLM pickles the classes that graphs check for
    native.register_oot(ExactGateLinear)


def review(routers: Routers, model: Any) -> Iterator[tuple[str, Router | str]]:
    """Every gate, once the expert kernels are chosen."""
    modules = dict(model.named_modules())
    found = {name: module for name, module in modules.items() if hasattr(module, "_moe_gate")}
    runners = {name: module for name, module in modules.items() if release.is_runner(module)}
    for name, runner in runners.items():
        block = modules[name.rpartition(".")[0]]
        beside = [module for module in block.modules() if hasattr(module, "_moe_gate")]
        if not beside:
            yield f"{name}'s gate", "it is no GateLinear"
        for gate in beside:
            if getattr(runner, "_fse_fuse_gate", False):
                gate._moe_gate = "vLLM multiplies it together with the shared expert's gate"
            elif runner.is_monolithic and (gate.out_dtype or gate.weight.dtype) != torch.float32:
                gate._moe_gate = gates.NARROW_LOGITS
    for name, block in modules.items():
        if name not in runners and any(map(_is_exact, block.children())):
            gates.warn_if_bypassed(routers, block)
    yield from ((name, gate._moe_gate) for name, gate in found.items())


def _is_exact(module: Any) -> bool:
    return isinstance(getattr(module, "_moe_gate", None), Router)
