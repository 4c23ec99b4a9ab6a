"""Which epoch a pass reads, which position a state records, and how a job resumes from one."""
