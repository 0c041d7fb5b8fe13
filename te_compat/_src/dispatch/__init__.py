"""From checked arguments to results: the mesh, the mask, the implementation, and bad rows."""
