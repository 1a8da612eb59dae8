import pytest
import torch

from rollout.advantages import gae, grpo, reinforce_pp, rloo, token_rewards, whiten

MASK = torch.tensor([[True, True, True, False], [True, False, False, False], [True] * 4])


def test_the_reward_sits_on_the_last_sampled_token():
    rewards = token_rewards(torch.tensor([1.0, 2.0, 3.0]), torch.full((3, 4), 0.25), MASK)
    assert rewards.tolist() == [
        [-0.25, -0.25, 0.75, 0],
        [1.75, 0, 0, 0],
        [-0.25, -0.25, -0.25, 2.75],
    ]


def test_gae_on_a_case_worked_by_hand():
    # The errors are 0 + .9 * .4 - .5 = -.14, then 0 + .9 * .2 - .4 = -.22, then 1 - .2 = .8.
    rewards, values = torch.tensor([[0, 0, 1, 7.0]]), torch.tensor([[0.5, 0.4, 0.2, 9.0]])
    expected = [-0.14 + 0.45 * (-0.22 + 0.45 * 0.8), -0.22 + 0.45 * 0.8, 0.8, 0]
    assert gae(rewards, values, MASK[:1], 0.9, 0.5)[0].tolist() == pytest.approx(expected)


@pytest.mark.parametrize(("gamma", "lmbda"), [(1, 1), (0.9, 0.95), (1, 0)])
def test_gae_is_its_definition_whatever_lies_outside_the_mask(gamma, lmbda):
    rewards, values, mask = torch.randn(20, 9), torch.randn(20, 9), torch.rand(20, 9) < 0.7
    for found, r, v, real in zip(
        gae(rewards, values, mask, gamma, lmbda), rewards, values, mask, strict=True
    ):
        r, v = r[real].tolist(), [*v[real].tolist(), 0]
        errors = [r[t] + gamma * v[t + 1] - v[t] for t in range(len(r))]
        expected = [
            sum((gamma * lmbda) ** k * error for k, error in enumerate(errors[t:]))
            for t in range(len(r))
        ]
        assert found[real].tolist() == pytest.approx(expected, abs=1e-5)
        assert not found[~real].any()


def test_they_agree_with_torchtunes_except_that_advantages_are_centred():
    rlhf = pytest.importorskip("torchtune.rlhf")
    scores, ours, theirs, values = torch.randn(3), *(torch.randn(3, 3, 4) * MASK)
    rewards = token_rewards(scores, 0.1 * (ours - theirs), MASK)
    expected, _, _ = rlhf.get_rewards_ppo(scores, ours, theirs, 0.1, MASK.sum(1) - 1)
    torch.testing.assert_close(rewards, expected)

    advantages = gae(rewards, values, MASK, 0.9, 0.8)
    uncentred, returns = rlhf.estimate_advantages(values, rewards, 0.9, 0.8, MASK)
    torch.testing.assert_close(advantages + values, returns)
    torch.testing.assert_close(whiten(advantages, MASK, keep_mean=True), uncentred)
    centred = whiten(advantages, MASK)[MASK]
    assert (centred.mean().item(), centred.std().item()) == pytest.approx((0, 1), abs=1e-5)


def test_one_token_whitens_to_zero():
    assert whiten(torch.tensor([[3.0, 5.0]]), torch.tensor([[True, False]])).tolist() == [[0, 0]]


def test_each_group_is_judged_alone_wherever_its_rows_lie():
    rewards, groups = torch.tensor([100.0, 1, 2, 100, 3, 130]), torch.tensor([7, 2, 2, 7, 2, 7])
    batch = {"rewards": rewards, "groups": groups}
    assert grpo(**batch, scale_advantages=False).tolist() == [-10, -1, 0, -10, 1, 20]
    expected = [-(3**-0.5), -1, 0, -(3**-0.5), 1, 2 * 3**-0.5]
    assert grpo(**batch).tolist() == pytest.approx(expected, abs=2e-4)
    assert rloo(**batch).tolist() == [-15, -1.5, 0, -15, 1.5, 30]
    whitened = [x / (602 / 5) ** 0.5 for x in (-10, -1, 0, -10, 1, 20)]
    assert reinforce_pp(**batch).tolist() == pytest.approx(whitened, abs=1e-4)


@pytest.mark.parametrize("value", [0.0, 0.1, 0.7, 1e6 / 3])
@pytest.mark.parametrize("advantage", [grpo, rloo, reinforce_pp])
def test_a_group_with_equal_rewards_has_no_advantages(advantage, value):
    found = advantage(rewards=torch.full((14,), value), groups=torch.arange(14) // 7)
    assert found.tolist() == [0] * 14


def test_groups_that_lost_rows_are_judged_among_those_left():
    batch = {
        "rewards": torch.tensor([1.0, 3, 9, 4, 4, 7]),
        "groups": torch.tensor([0, 0, 2, 3, 3, 3]),
    }
    assert grpo(**batch, scale_advantages=False).tolist() == [-1, 1, 0, -1, -1, 2]
    assert grpo(**batch)[2] == rloo(**batch)[2] == reinforce_pp(**batch)[2] == 0
