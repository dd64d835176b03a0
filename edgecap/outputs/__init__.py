"""Files that captions are written to."""
