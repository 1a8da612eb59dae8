import pytest

for name in ("torchtune", "omegaconf", "datasets", "wandb"):
    pytest.importorskip(name)
