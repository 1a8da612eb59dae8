"""Generation. A request goes from ``api`` through ``session`` and ``checker`` into ``loop``.

docs/architecture.md follows one through all the files.
"""
