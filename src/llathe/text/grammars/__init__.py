"""JSON schemas, GBNF and built grammars, each translated to the Lark that llguidance reads."""
