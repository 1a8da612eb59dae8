"""What the recipes share: configs, prompt files, stored results and reports. Not a public API."""
