"""The private names of other libraries that we rely on, in one file for each library.

No other module may use one. ``tests/internals`` has a test that fails when one of them changes.
"""
