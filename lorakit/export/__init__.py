"""What is made from an adapter: a merged model, a GGUF file, a mix, a copy to share."""
