"""The formats that write each argument as a key and an unquoted value."""
