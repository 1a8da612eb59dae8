"""Where a shadow's attention layers call out to the engine."""

from torch import Tensor

from rollout.kernels.reference.attention import Attend, AttentionSpec


class Router:
    """Stands in for the attention of every layer, and hands it to the current ``attend``."""

    attend: Attend

    def __init__(self) -> None:
        self.layers_run: list[int] = []
        self.specs: dict[int, AttentionSpec] = {}  # of the layers that have run

    def __call__(self, spec: AttentionSpec, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """``q [1, h, t, d]`` and ``k, v [1, kv, t, d]`` give ``[1, t, h, d]``."""
        self.specs[spec.layer] = spec
        if not q.dtype == k.dtype == v.dtype:  # under autocast, rotary embeddings promote q and k
            q, k = q.to(v.dtype), k.to(v.dtype)
        # Indexing's backward pass would copy, and that of squeeze does not.
        return self.route(spec, q.squeeze(0), k.squeeze(0), v.squeeze(0))[None]

    def route(self, spec: AttentionSpec, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """With the shapes of ``Attend``."""
        self.layers_run.append(spec.layer)
        return self.attend(spec, q, k, v)
