"""Plain torch for two attention steps that SGLang runs only with Triton or AMX.

Without them, MiniMax-M2 would load its experts and fail at the first request, and gpt-oss would
be refused.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import torch

from moe_router._engines.hooking import hook, optional

_GPT_OSS = "gpt-oss on a CPU without AMX"
_BACKEND = "sglang.srt.layers.attention.torch_native_backend"
_CHECKS = "sglang.srt.arg_groups.model_hook"


def install() -> None:
    target = "sglang.srt.models.minimax_m2:MiniMaxM2QKRMSNorm._forward_naive"
    hook(target, _qk_norm, ("q", "k"), feature="MiniMax-M2 on a CPU without AMX")
    kind = f"{_BACKEND}:TorchNativeAttnBackend"
    backend = optional(_GPT_OSS, _BACKEND)
    if optional(_GPT_OSS, f"{kind}._make_sliding_window_mask") and all(
        hook(f"{kind}.forward_{mode}", partial(_forward, backend), feature=_GPT_OSS)
        for mode in ("extend", "decode")
    ):
        target = f"{_CHECKS}:handle_model_specific_adjustments"
        hook(target, partial(_check_model, optional(_GPT_OSS, _CHECKS)), feature=_GPT_OSS)


def _qk_norm(_triton: Any, norms: Any, q: torch.Tensor, k: torch.Tensor) -> tuple[Any, Any]:
    normalize = inspect.unwrap(type(norms._q_norm).forward)  # which SGLang would compile
    return normalize(norms._q_norm, q), normalize(norms._k_norm, k)


def _check_model(checks: Any, original: Callable[..., Any], arguments: Any) -> Any:
    """SGLang lists the backends that have sinks, and torch_native now has."""
    backends = checks.attention_backends_of

    def as_listed(view: Any) -> tuple[str, ...]:
        model = checks.model_config_of(arguments).hf_config.architectures[0]
        sinks = {"torch_native": "intel_amx"} if model == "GptOssForCausalLM" else {}
        return tuple(sinks.get(name, name) for name in backends(view))

    with mock.patch.object(checks, "attention_backends_of", as_listed):
        return original(arguments)


def _forward(
    backend: Any, original: Callable[..., Any], *args: Any, sinks: Any = None, **kwargs: Any
) -> Any:
    if sinks is None:
        return original(*args, **kwargs)
    with mock.patch.object(backend, "scaled_dot_product_attention", partial(_attend, sinks)):
        return original(*args, **kwargs)


def _attend(
    sinks: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None,
    is_causal: bool,
    **options: Any,
) -> torch.Tensor:
    """A head's sink is the logit of one more position, whose key and value are zero."""
    heads, queries, keys = len(sinks), query.shape[-2], key.shape[-2]
    if is_causal:
        attn_mask = torch.ones(queries, keys, dtype=torch.bool).tril()
    logits = query.new_zeros(1, heads, queries, keys + 1)
    logits[..., -1] = sinks[:, None]
    if attn_mask is not None:
        logits[..., :-1].masked_fill_(~attn_mask, -torch.inf)
    key, value = (torch.nn.functional.pad(each, (0, 0, 0, 1)) for each in (key, value))
    return torch.nn.functional.scaled_dot_product_attention(query, key, value, logits, **options)
