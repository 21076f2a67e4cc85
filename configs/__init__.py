"""Training recipes: each file has `get_config()` and a table of `VARIANTS`."""
