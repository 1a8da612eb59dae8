"""A session or a stream notices weights that change outside ``paused``."""

import pytest
import torch

import rollout
from tests import oracle, tiny


def fused_step(model):
    weight = model.model.norm.weight
    weight.grad = torch.zeros_like(weight)
    weight.grad[1] = 1  # one number, which no spot check reads
    torch.optim.SGD([weight], lr=1, fused=True).step()


CHANGES = {
    "fused": fused_step,
    "in place": lambda model: model.model.norm.weight.detach()[1:2].add_(1),
    "through data": lambda model: model.lm_head.weight.data.mul_(2),
    "new data": lambda model: setattr(model.lm_head.weight, "data", 2 * model.lm_head.weight.data),
    "assigned": lambda model: model.load_state_dict(tiny.nearly(model).state_dict(), assign=True),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_an_error_until_a_pause_takes_it_up(llama, change):
    prompts = tiny.prompts(4, 7)
    stream = rollout.Engine(llama).stream(prompts[:1], max_new_tokens=4)
    with rollout.Engine(llama).session() as session:
        ids = session.add(prompts, max_new_tokens=1)
        next(stream)
        CHANGES[change](llama)
        for go_on in (session.step, stream.__next__):
            with pytest.raises(RuntimeError, match=r"paused\(\)"):
                go_on()
        with session.paused():
            pass
        while session.unfinished:
            session.step()
        oracle.assert_matches(llama, prompts, session.take(ids))


def test_other_work_between_steps_is_no_change(llama):
    with rollout.Engine(llama).session() as session:
        session.add(tiny.prompts(4), max_new_tokens=3)
        while session.unfinished:
            session.step()
            fused_step(tiny.llama())
            out = rollout.generate(llama, [[1]], max_new_tokens=1)
            rollout.score(llama, out).sum().backward()
        assert session.take().lengths.tolist() == [3]
