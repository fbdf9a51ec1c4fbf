"""Works from stored results: baselines, comparisons and bisection."""
