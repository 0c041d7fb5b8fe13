"""``te-compat doctor``: what is installed, whether it works, and how to repair it."""
