from pathlib import Path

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


@pytest.fixture(scope="session")
def older(tmp_path_factory):
    """The settings of a router whose backend serves only what ABI 1.0 had."""
    from support import ROOT, SMALL, run  # which imports torch

    folder = tmp_path_factory.mktemp("older")
    inner = Router(routing=SMALL, backend="cpu_generic").info["backend"]["path"]
    source, include = Path(__file__).with_name("older_plugin.c"), ROOT / "plugin_api" / "include"
    library = folder / "libmoe_router_older.so"
    run(
        "cc", "-shared", "-fPIC", f'-DINNER="{inner}"', "-I", include, source, "-o", library, "-ldl"
    )
    return {"routing": SMALL, "backend": "older", "plugin_dirs": [folder]}


@pytest.fixture
def no_grad():
    with pytest.importorskip("torch").no_grad():
        yield
