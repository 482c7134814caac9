"""What people see of data and runs: in the terminal, and as HTML pages."""
