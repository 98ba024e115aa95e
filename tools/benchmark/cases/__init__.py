"""The benchmarks. A module is imported only when one of its benchmarks is named."""
