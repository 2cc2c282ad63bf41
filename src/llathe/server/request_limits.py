"""Upper limits on what one request may ask for. Each is far above real use."""

HEADER_BYTES = 64 << 10
BODY_BYTES = 8 << 20
NESTING = 64
SAMPLES = 64
"""Answers to one prompt."""
STOP_STRINGS = 128
STOP_CHARACTERS = 256
ALTERNATIVES = 100
"""Log-probabilities at one position."""
QUEUE = 512
"""Answers that run or wait, unless the command line says otherwise."""
