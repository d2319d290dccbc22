"""Time and memory benchmarks of every interface. docs/benchmarks.md has the results."""
