"""How the parts of any `Source` are dealt, shuffled and resumed."""
