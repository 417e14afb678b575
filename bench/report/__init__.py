"""A run's results: their file, their targets, and their tables and charts."""
