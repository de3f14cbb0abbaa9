"""What `plsc benchmark` runs. The scripts in benchmarks/ use its clock and its processes too."""
