"""vLLM's plugin entry point. docs/vllm.md says what it does."""

from moe_router import _engines

__all__ = ["register"]


def register() -> None:
    """Routes vLLM's MoE layers if MOE_ROUTER_CONFIG is set. vLLM calls it in each process."""
    _engines.start("vllm")
