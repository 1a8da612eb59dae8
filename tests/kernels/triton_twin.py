"""The Triton kernel against its plain twin, on any device."""

import torch

from rollout.kernels.block_table import BlockTable
from rollout.kernels.cuda import paged_attention as triton_kernel
from rollout.kernels.reference import paged_attention as reference
from rollout.models.attention import AttentionSpec


def assert_kernel_equals_its_twin(spec, h, kv, d, dtype, device):
    lengths, counts = [1, 2, 70, 37, 150], [1, 1, 1, 37, 21]
    contexts = torch.randperm(400)[: sum(lengths)].split(lengths)
    table = BlockTable.build(contexts, counts, torch.device(device))
    keys, values = torch.full((2, kv, 400, d), torch.nan, dtype=dtype, device=device)
    keys[:, table.slots], values[:, table.slots] = torch.randn(2, kv, sum(lengths), d).to(keys)
    q = torch.randn(h, sum(counts), d).to(keys).transpose(0, 1)
    expected = reference.paged_attention(spec, q.float(), keys.float(), values.float(), table)
    for most in (1, triton_kernel.tile_tokens(h, kv)):
        tiles, first = [], 0
        for count, start, end in table.sequences:
            for i in range(0, count, most):
                tiles.append((first + i, min(most, count - i), start, end - start - count + i))
            first += count
        tiles = torch.tensor(tiles, device=device).T.contiguous()
        out = triton_kernel.attention(spec, q, keys, values, table.slots, tiles, most)
        tolerance = max(2e-5, 4 * torch.finfo(dtype).eps)
        torch.testing.assert_close(out.float(), expected, atol=tolerance, rtol=0)


KERNEL_CASES = [
    (AttentionSpec(0, 0.3), 6, 2, 8, torch.float32),
    (AttentionSpec(0, 0.3, window=6, softcap=1.5), 2, 2, 40, torch.float32),
    (AttentionSpec(0, 0.1, window=80, softcap=50), 71, 1, 16, torch.float32),
    (AttentionSpec(0, 0.1), 4, 1, 64, torch.float16),
]
