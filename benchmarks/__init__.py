"""The project's measurements. `python -m benchmarks --help` lists the timings."""
