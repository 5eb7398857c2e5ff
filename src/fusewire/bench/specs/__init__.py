"""Each operator's inputs, formula and peers, for the benchmarks and the contract suite."""
