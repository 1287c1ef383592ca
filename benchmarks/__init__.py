"""Step time, memory and training quality beside the peers."""
