"""Other libraries' calls for a product on a GPU."""
