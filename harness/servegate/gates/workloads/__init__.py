"""What the perf and traces gates share: limits, metrics and their baselines."""
