"""Grammars: from the JSON of a format to the tokens that may come next. xgrammar is imported with the first one."""

from kvferry_engine.grammar.cache import Grammars
from kvferry_engine.grammar.constraint import Constraint, GrammarError

__all__ = ["Constraint", "GrammarError", "Grammars"]
