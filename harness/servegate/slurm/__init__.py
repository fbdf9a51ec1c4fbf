"""Runs each cell as a Slurm job, and gathers what the jobs leave."""
