"""Other projects' agents, in environments of their own, which make test-agents installs."""
