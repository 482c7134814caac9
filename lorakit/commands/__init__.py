"""One module per verb. These functions are the Python API.

Each imports torch inside its body, so that `--help` and a mistake in a recipe answer at once.
"""
