"""Public benchmarks by name, each with its authors' metrics. docs/metrics.md describes them."""
