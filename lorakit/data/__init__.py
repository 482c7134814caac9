"""From files to a tokenized data set: source -> row -> record -> example. Nothing here imports torch."""
