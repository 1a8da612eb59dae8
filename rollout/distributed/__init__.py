"""Several processes: groups, FSDP2, the messages of a pipeline, and the watch for failures."""
