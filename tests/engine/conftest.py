import pytest
import torch


@pytest.fixture(autouse=True, scope="package")
def _one_thread():
    """On a busy machine torch's idle threads would spin for longer than these tests work."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
