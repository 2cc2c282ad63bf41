"""The HTTP server. `app.py` assembles it, and `dialects/` has Tabby's, OpenAI's and llama.cpp's
APIs.
"""
