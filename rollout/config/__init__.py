"""From a YAML file or ``fit``'s arguments to a checked config, and from that to a run's objects.

``command``, ``cli`` and ``fit`` are the ways in. ``reading`` makes the config, whose keys
``run_config`` and ``train_config`` declare. ``building`` makes the objects, and ``saved`` writes
the config and compares a resume with it. Only this package, ``offline`` and the recipes see one.
"""
