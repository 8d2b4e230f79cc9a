"""`fasttx qualify`: checks and times the optional GPU paths on the user's GPU, and chooses its defaults."""
