"""From a row of logits to the next token, and the rules that end an answer early."""
