"""The profile wraps the engine's own methods by name, so a renamed or bypassed one breaks it."""

from benchmarks import share
from benchmarks.workloads import Workload
from tests import tiny


def test_the_profile_times_every_part_of_a_step():
    work = Workload(tiny.prompts(5, 9), new_tokens=4)
    report = share.profile(tiny.wide_llama(), work)
    parts = {entry.rpartition(" ")[0] for entry in report.split(", ")}
    # A part is listed only if its wrapper was called.
    assert parts == {"products", "attention", "sampling", "the rest of the forward", "the loop"}
