"""What JAX and TensorFlow share: both compile the whole step with XLA."""
