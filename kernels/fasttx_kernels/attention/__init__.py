"""Attention: `rules` says who sees whom, `schedule` who computes what, and `launcher` runs it."""
