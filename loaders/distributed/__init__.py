"""Which rank this process is, and how the ranks of a job stay consistent."""
