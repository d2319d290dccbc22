"""Accuracy and speed benchmarks on real and simulated scans."""
