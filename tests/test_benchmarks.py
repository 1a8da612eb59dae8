"""The profile wraps the engine's own methods by name, so a renamed or bypassed one breaks it."""

from benchmarks import share
from benchmarks.workloads import Workload
from tests import tiny


def test_the_profile_times_every_part_of_a_step():
    work = Workload(tiny.prompts(5, 9), new_tokens=4)
    report = share.profile(tiny.wide_llama(), work)
    parts = {entry.rpartition(" ")[0] for entry in report.split(", ")}
    assert "other work 0%" not in report
    # Any other part is listed only if its wrapper was called.
    in_layers = {"attention", "the layers' other work"}
    assert parts == {*in_layers, "sampling", "the rest of the forward", "the loop"}
