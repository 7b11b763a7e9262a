"""The ways to generate that the benchmarks compare. All are greedy and ignore end tokens."""
