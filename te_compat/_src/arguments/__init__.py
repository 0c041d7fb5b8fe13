"""What callers pass, checked and normalised."""
