"""From a YAML file or ``fit``'s arguments to a checked config, and from that to a run's objects.

``reading`` makes the config, whose keys ``run_config`` and ``train_config`` declare. ``building``
makes the objects. Nothing outside this package and the recipes sees a config.
"""
