"""How each family writes its calls and reasoning. One record reads, writes and constrains them."""
