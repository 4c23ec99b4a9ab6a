"""The validate and commit stages: checking a run's changes, and publishing them as the next version."""
