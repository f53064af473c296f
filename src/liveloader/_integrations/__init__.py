"""What trainers need in order to follow a live loader. No trainer is imported until it is used."""
