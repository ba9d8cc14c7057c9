import pytest


@pytest.fixture(scope="module")
def one_thread():
    """On tiny tensors, torch's other threads cost more than they give."""
    torch = pytest.importorskip("torch")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
