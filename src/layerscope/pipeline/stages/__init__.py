"""The workflow's steps. Each is a function from settings and files to files."""
