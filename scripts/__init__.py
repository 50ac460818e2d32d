"""The steps of an install that pip cannot do. They need only the standard library."""
