"""What the model keeps for each sequence: the paged KV cache, its prefix cache and their sizes."""
