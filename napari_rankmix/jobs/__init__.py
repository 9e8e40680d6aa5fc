"""Start, monitor and cancel jobs, in this process, a detached process or on Slurm."""
