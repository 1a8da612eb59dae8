import pytest

pytest.importorskip("torchtune")

from tests.recipes.conftest import folder, recipe, train  # noqa: F401
