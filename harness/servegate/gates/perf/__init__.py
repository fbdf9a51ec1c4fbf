"""The perf gate, for workloads of fixed length."""
