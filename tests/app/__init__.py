import pytest

for name in ("torchtune", "omegaconf", "datasets"):
    pytest.importorskip(name)
