"""The trainer's forwards on rows that are known: ``score`` and ``values``, in passes that fit."""
