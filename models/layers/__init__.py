"""What both models are built from."""
