"""Neural networks, their training loop and their kernels. No other package imports torch."""
