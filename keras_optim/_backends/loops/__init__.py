"""What JAX and torch share on a CPU: a pass, written out as loops in C++."""
