"""The Triton kernels against their plain twins, on harder inputs than ``checks`` has time for."""

from itertools import product

import torch

from rollout.kernels.block_table import BlockTable
from rollout.kernels.cuda import paged_attention, sampling
from rollout.kernels.reference import paged_attention as plain_attention
from rollout.kernels.reference import sampling as plain_sampling
from rollout.models.attention import AttentionSpec

ATTENTION_CASES = [
    (AttentionSpec(0, 0.1, window=140, softcap=50), 7, 1, 16, torch.float32),
    (AttentionSpec(0, 0.3), 6, 2, 8, torch.float32),
    (AttentionSpec(0, 0.3, window=6, softcap=1.5), 2, 2, 40, torch.float32),
    (AttentionSpec(0, 0.1), 4, 1, 64, torch.float16),
]


def assert_attention_equals_its_twin(spec, h, kv, d, dtype, device):
    lengths, counts = [1, 2, 70, 17, 300], [1, 1, 1, 17, 3]
    contexts = torch.randperm(500)[: sum(lengths)].split(lengths)
    table = BlockTable.build(contexts, counts, torch.device(device))
    slots = torch.nn.utils.rnn.pad_sequence(contexts, batch_first=True).int().to(device)
    keys, values = torch.full((2, kv, 500, d), torch.nan, dtype=dtype, device=device)
    keys[:, table.slots], values[:, table.slots] = torch.randn(2, kv, sum(lengths), d).to(keys)
    q = torch.randn(h, sum(counts) + 1, d).to(keys).transpose(0, 1)  # the last one is idle
    expected = plain_attention.paged_attention(
        spec, q[:-1].float(), keys.float(), values.float(), table
    )
    for most, splits in product((1, paged_attention.tile_tokens(h, kv)), (1, 2)):
        tiles, first = [(sum(counts), 0, 0, 0)], 0
        for line, (length, count) in enumerate(zip(lengths, counts, strict=True)):
            for i in range(0, count, most):
                tiles.append((first + i, min(most, count - i), line, length - count + i))
            first += count
        tiles.append((0, -1, 0, 0))  # it must leave the first token's result alone
        tiling = paged_attention.Tiling(slots, torch.tensor(tiles).T.contiguous().to(device), most)
        out = paged_attention.attention(spec, q, keys, values, tiling, splits)
        tolerance = max(2e-5, 4 * torch.finfo(dtype).eps)
        torch.testing.assert_close(out[:-1].float(), expected, atol=tolerance, rtol=0)
        assert not out[-1].any()


def assert_top_p_keeps_what_a_sort_keeps(device):
    scores = torch.randn(5, 3000) * torch.tensor([0.01, 3, 30, 2, 0])[:, None]
    scores[3] = scores[3].round()  # with many ties
    scores[1, ::3] = -torch.inf
    scores -= scores.amax(1, keepdim=True)
    best = scores.sort(descending=True).values
    for p in (1e-9, 0.5, 0.95):
        last_kept = (best.double().softmax(1).cumsum(1) < p).sum(1, keepdim=True)
        found = sampling.top_p_threshold(scores.to(device), p)
        assert torch.equal(found.cpu(), best.gather(1, last_kept))
    counts = torch.tensor([1, 2000, 65, 700, 3000])
    found = sampling.top_count_threshold(scores.to(device), counts.to(device))
    assert torch.equal(found.cpu(), best.gather(1, counts[:, None] - 1))


def assert_random_numbers_have_the_same_bits(device):
    keys, positions = torch.tensor([-(2**63), 5, 2**63 - 1]), torch.tensor([0, 9, 2**17])
    found = sampling.uniform(keys.to(device), positions.to(device), 1100)
    assert torch.equal(found.cpu(), plain_sampling.uniform(keys, positions, 1100))
