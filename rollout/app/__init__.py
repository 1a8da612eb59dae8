"""What the recipes need beside the library: the command line, configs, data and output."""
