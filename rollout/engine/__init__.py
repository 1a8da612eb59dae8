"""Generation. A request goes from ``rollout.api`` through ``session`` and ``checker`` to ``loop``.

docs/architecture.md follows one through all the files.
"""
