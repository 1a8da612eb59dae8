"""Environments: the user's code that answers the policy between its turns.

A turn has one path. ``pending`` hands it to a function beside the decode loop. That function comes
from ``toolbox``, which runs any tool calls, and else passes the turn on. In a run, ``per_sample``
builds it for each sample from the keys ``tools``, ``environment`` and ``environment_factory``.
"""
