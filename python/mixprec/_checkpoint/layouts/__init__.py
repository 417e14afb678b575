"""How published checkpoints store quantised weights.

`layout` says what a layout is, `methods` and `compressed_tensors` say which layouts a config allows, `finding` matches
them with a checkpoint's tensors, and `storing` goes the other way.
"""
