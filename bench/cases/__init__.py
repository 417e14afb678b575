"""What is timed. `on_cpu` and `on_gpu` list the cases, and the other modules build them."""
