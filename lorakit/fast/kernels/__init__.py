"""The fast paths: tensors in, tensors out, each with a plain twin in its test."""
