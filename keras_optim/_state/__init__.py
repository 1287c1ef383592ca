"""What is kept for each weight, and how it is stored."""
