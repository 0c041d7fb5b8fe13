"""Finding the user's files, parsing them, and resolving their imports of each other."""
