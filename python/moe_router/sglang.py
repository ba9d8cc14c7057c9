"""SGLang's plugin entry point. docs/sglang.md says what it does."""

from moe_router import _engines

__all__ = ["register"]


def register() -> None:
    """Routes SGLang's MoE layers if MOE_ROUTER_CONFIG is set. SGLang calls it in each process."""
    try:
        _engines.start("sglang")
    except Exception as error:
        # SGLang logs a plugin's Exception and serves without the plugin.
        raise SystemExit(f"moe_router: {type(error).__name__}: {error}") from error
