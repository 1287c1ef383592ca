"""On a CPU: loops in C++ that XLA calls, as its own have one result each."""
