"""Guesses an answer's next tokens, so that one step can give several.

A guess is kept only if it equals the token that the model samples at its position. So nothing in this package can
change an answer: a poor guess or a wrong estimate costs only time.
"""
