"""One cell, from preflight to release. Shared by the plugin and the commands."""
