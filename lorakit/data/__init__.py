"""From files to records to examples. Nothing here imports torch."""
