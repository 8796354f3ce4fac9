"""Other libraries' calls on our kernels, with their arguments, layouts and results."""
