"""All that depends on how Keras works inside."""
