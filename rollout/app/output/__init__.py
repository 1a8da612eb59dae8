"""All that a run writes: its folder, its files, its logger and the terminal."""
