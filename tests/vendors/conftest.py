import pytest

from devloader.vendors import hardware, pinning, registry
from tests.vendors.fakes import Host


@pytest.fixture
def host(monkeypatch, tmp_path):
    monkeypatch.setattr(hardware, "ROOT", tmp_path)
    for backend in registry.BACKENDS:
        for name in backend.visibility:
            monkeypatch.delenv(name, raising=False)
    pinning._announce.cache_clear()
    return Host(monkeypatch, tmp_path)
