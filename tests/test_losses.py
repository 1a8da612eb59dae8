import math

import pytest
import torch

from rollout.losses import PPOLoss, clipped_objective, kl_estimate, token_mean


def test_clipping_stops_only_a_move_that_has_gone_far_enough():
    logprobs = torch.tensor([1.5, 0.5, 1.5, 0.5, 1.1]).log().requires_grad_()
    advantages = torch.tensor([2.0, 2, -2, -2, 2])
    losses, clipped = clipped_objective(logprobs.exp(), advantages, 0.2, 0.3)
    losses.sum().backward()
    assert losses.tolist() == pytest.approx([-2.6, -1, 3, 1.6, -2.2])
    assert clipped["clip_fraction_high"].tolist() == [True, False, False, False, False]
    assert clipped["clip_fraction_low"].tolist() == [False, False, False, True, False]
    assert logprobs.grad.tolist() == pytest.approx([0, -1, 3, 0, -2.2])


def test_the_policy_loss_is_torchtunes():
    loss = pytest.importorskip("torchtune.rlhf.loss").PPOLoss(epsilon=0.2)
    (old, new, advantages), mask = torch.randn(3, 4, 6), torch.rand(4, 6) < 0.6
    _, expected, _, _, fraction = loss(old, new, advantages, old, old, old, mask, mask)
    losses, clipped = clipped_objective((new - old).exp(), advantages, 0.2)
    torch.testing.assert_close(token_mean(losses, mask), expected)
    torch.testing.assert_close(token_mean(clipped["clip_fraction"].float(), mask), fraction)


def test_the_kl_estimate_averages_to_the_kl():
    p, q = torch.tensor([0.5, 0.5]), torch.tensor([0.9, 0.1])
    estimates = kl_estimate(p.log(), q.log())
    assert (estimates > 0).all()
    assert (p * estimates).sum().item() == pytest.approx(0.5 * math.log(0.25 / 0.09))


def test_a_token_mean_ignores_padding():
    x = torch.tensor([[1.0, 2, 3], [10, torch.nan, torch.inf]])
    assert token_mean(x, x.isfinite()) == 4


def test_our_ppo_loss_and_its_gradients_are_torchtunes():
    from torchtune.rlhf.loss import PPOLoss as TorchtunesLoss

    old, step, advantages, old_values, change, returns = torch.randn(6, 5, 9)
    mask = torch.rand(5, 9) < 0.7
    results = []
    for kind in (PPOLoss, TorchtunesLoss):
        new, values = (old + 0.3 * step).requires_grad_(), (old_values + change).requires_grad_()
        loss = kind(epsilon=0.1, value_clip_range=0.5, value_coeff=0.3)
        inputs = old, new, advantages, old_values, values, returns
        found = loss(*inputs, padding_masks=mask, value_padding_masks=mask)
        results.append([*found, *torch.autograd.grad(found[0], [new, values])])
    assert 0 < results[0][4] < 1  # some tokens are clipped
    torch.testing.assert_close(*results)
