"""Reads run folders from outside, and works out what the report, the page and `status` show."""
