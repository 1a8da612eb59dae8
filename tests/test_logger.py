"""The default metric logger."""

from rollout.logger import Logger, TextFile


def test_it_writes_a_line_per_call_in_which_a_sample_stays_text(tmp_path):
    logger = Logger(TextFile(tmp_path / "logs"), tmp_path / "logs")
    logger.log({"reward": 0.5, "kl": None}, step=1)
    logger.log_table("samples", [{"completion": "a\nStep 2 | \x1b[2J"}], step=1)
    (path,) = (tmp_path / "logs").iterdir()
    expected = ["Step 1 | reward:0.5 ", r"Step 1 | samples/completion:'a\nStep 2 | \x1b[2J' "]
    assert path.read_text().splitlines() == expected  # before it is closed
    logger.close()
