"""Run the plan of a pass: in the training process or in subprocesses, and then onto a device."""
