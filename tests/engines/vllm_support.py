"""vLLM's routers, with the adapter and without."""

import inspect

import torch
from engine_support import EXPERTS, TOP_K, assert_same_routes, batch, bias
from vllm.model_executor.layers.fused_moe.router import router_factory
from vllm.model_executor.model_loader import utils as loading

from moe_router._engines import vllm_hooks, vllm_routers


def make(create, flags):
    if isinstance(flags.get("e_score_correction_bias"), str):
        flags = flags | {"e_score_correction_bias": torch.nn.Parameter(bias())}
    return create(**{"top_k": TOP_K, "global_num_experts": EXPERTS, **flags})


def ours(**flags):
    return make(router_factory.create_fused_moe_router, flags)


def native(**flags):
    return make(inspect.unwrap(router_factory.create_fused_moe_router), flags)


def taken(gpu_class, **flags):
    """On a CPU the factory makes only CPURouter, so a GPU's class is handed over by itself."""
    router = make(gpu_class, flags)
    decided = vllm_routers.take(vllm_hooks._routers, router, vllm_routers.Built(EXPERTS))
    assert not isinstance(decided, str), decided
    return router


def compare(our_router, native_router):
    routes = our_router.select_experts(*batch())
    assert_same_routes(routes, native_router.select_experts(*batch()))
    return routes


def loading_log(model, vllm_config, caplog):
    """Finishes loading the model, and gives the one line that the test has logged."""
    loading.process_weights_after_loading(model, vllm_config.model_config, torch.device("cpu"))
    (record,) = {record for record in caplog.records if "moe-router in" in record.getMessage()}
    return record.getMessage()
