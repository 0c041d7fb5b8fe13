"""The only code that imports ``transformer_engine``, always inside a function."""
