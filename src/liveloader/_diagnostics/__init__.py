"""What is slow or wrong in any loader."""
