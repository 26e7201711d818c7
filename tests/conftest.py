import pytest
from hypothesis import HealthCheck, settings

from devloader.settings import VARIABLES

pytest_plugins = ["pytester"]

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _default_settings(monkeypatch):
    for name in VARIABLES:
        monkeypatch.delenv(name, raising=False)
