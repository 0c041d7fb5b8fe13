"""What each release of TransformerEngine offers, and how that changed between releases."""
