"""The result of an audit, and the formats in which it is printed."""
