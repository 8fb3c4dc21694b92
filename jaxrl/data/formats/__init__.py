"""A file for each format, and what their readers share."""
