import platform

import ml_dtypes
import pytest

from moe_router import Router


@pytest.fixture(scope="module")
def one_thread():
    """On tiny tensors, torch's other threads cost more than they give."""
    torch = pytest.importorskip("torch")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(params=["numpy", "torch", "torch without DLPack's exchange"])
def array(request, monkeypatch):
    """Gives a torch tensor's memory and layout to the library under test."""
    torch = pytest.importorskip("torch")
    from moe_router._torch import arrays, private

    if "without" in request.param:
        monkeypatch.setattr(arrays, "_exchange_api", lambda: None)
        monkeypatch.setattr(private, "empty_strided_cpu", None)
    # Routers remember how to read tensors, and equal ones are shared unless this differs.
    monkeypatch.setenv("MOE_ROUTER_PLUGIN_PATH", f"/nonexistent/{request.param}")

    def as_numpy(tensor):
        if tensor.dtype == torch.bfloat16:
            return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
        return tensor.numpy()

    return as_numpy if request.param == "numpy" else lambda tensor: tensor


ISAS = {"x86_64": ["sse4", "avx2", "avx512", "avx512_bf16"], "aarch64": ["neon"]}


@pytest.fixture(params=["scalar", *ISAS.get(platform.machine(), [])])
def isa_router(request):
    """cpu_generic, held to each instruction set in turn."""
    from support import SMALL

    router = Router(
        routing=SMALL, backend="cpu_generic", backend_options={"max_isa": request.param}
    )
    if router.info["backend"]["isa"] != request.param.removesuffix("_bf16"):
        pytest.skip(f"this CPU has no {request.param}")
    return router


@pytest.fixture(scope="session")
def older(tmp_path_factory):
    """The settings of a router whose backend serves only what ABI 1.0 had."""
    from support import SMALL, build_wrapper  # which imports torch

    folder = tmp_path_factory.mktemp("older")
    build_wrapper("older_plugin.c", folder / "libmoe_router_older.so")
    return {"routing": SMALL, "backend": "older", "plugin_dirs": [folder]}


@pytest.fixture
def no_grad():
    with pytest.importorskip("torch").no_grad():
        yield
