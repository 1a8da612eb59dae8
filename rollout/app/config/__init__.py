"""From a YAML file and overrides to a checked config. No part of a run gets the whole of it."""
