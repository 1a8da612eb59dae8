import pytest


@pytest.fixture(autouse=True)
def _threaded(two_threads):
    """The kernels share their work out."""
