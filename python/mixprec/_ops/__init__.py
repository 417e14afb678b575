"""The public functions. Each parses its options and calls its operator in csrc/ops."""
