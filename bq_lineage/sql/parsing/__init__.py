"""A recursive descent parser for GoogleSQL. It builds the nodes of `tree.py` and `statements.py` from tokens."""
