"""From files to tokens: source -> row -> conversation -> example. Nothing here imports torch."""
