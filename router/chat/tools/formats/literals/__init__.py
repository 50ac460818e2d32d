"""The formats that write arguments as the literals of a programming language."""
