import json

import pytest

from rollout.errors import summarise


def test_a_summary_names_the_users_line_and_not_a_librarys():
    with pytest.raises(json.JSONDecodeError) as caught:
        json.loads("{")
    assert summarise(caught.value).endswith(f"at {__file__}:{caught.tb.tb_lineno}")
