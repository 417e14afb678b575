"""Slow, obvious definitions of mixprec's arithmetic. They import nothing from it."""
