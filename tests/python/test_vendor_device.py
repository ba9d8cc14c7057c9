"""A third party's device, from torch."""

from pathlib import Path

import pytest
import torch

from moe_router import Router, UnavailableError
from support import SMALL, build_wrapper, run_python


@pytest.fixture(scope="module")
def plugin(tmp_path_factory):
    return build_wrapper(
        "vendor_plugin.c", tmp_path_factory.mktemp("acme") / "libmoe_router_acme.so"
    )


def test_a_device_that_torch_lacks_fails_when_its_router_is_made(plugin):
    with pytest.raises(UnavailableError, match=r"torch has no device named acme.*PrivateUse1"):
        Router(routing=SMALL, backend=plugin)


@pytest.mark.skipif(not hasattr(torch._C, "_acc"), reason="this torch has no Python backends")
def test_calls_run_on_the_stream_that_the_vendors_hook_gives(plugin):
    run_python(
        """
        import ctypes, sys
        import pytest, torch
        from moe_router import InvalidArgumentError, Router, UnavailableError
        from support import SMALL, assert_same, randn
        from vendor_device import to_device, to_host

        def open_router(**more):
            return Router(routing=SMALL, backend=sys.argv[1], **more)

        with pytest.raises(UnavailableError, match="torch.acme has no function moe_router_stream"):
            open_router()
        torch.acme.moe_router_stream = lambda index: object()
        with pytest.raises(InvalidArgumentError, match="wanted a moer_stream's kind and handle"):
            open_router()
        torch.acme.moe_router_stream = lambda index: (0x10000, stream + index)
        stream = 1
        with pytest.raises(UnavailableError, match="finds 1 acme devices"):
            open_router(device="acme:1")

        def stage(router, hidden, weight):
            weights, ids = router.route(hidden_states=hidden, gate_weight=weight)
            plan = router.plan(ids)
            return weights, ids, router.combine(router.permute(hidden, plan), weights, plan)

        router, inputs = open_router(), (randn(70, 16), randn(8, 16))
        assert router.device == "acme:0"
        wanted = stage(Router(routing=SMALL, backend="cpu_generic"), *inputs)
        last_stream = ctypes.c_void_p.in_dll(ctypes.CDLL(sys.argv[1]), "last_stream")
        for stream, run in ((7, stage), (8, torch.compile(stage, fullgraph=True, backend="eager"))):
            found = run(router, *map(to_device, inputs))
            assert {str(each.device) for each in found} == {"acme:0"}
            assert_same(map(to_host, found), wanted)
            assert last_stream.value == stream
        for logits in (randn(2, 8), randn(2, 8).numpy()):
            with pytest.raises(InvalidArgumentError, match="logits is .*acme:0"):
                router.route(logits)
        """,
        plugin,
        cwd=Path(__file__).parent,
    )
