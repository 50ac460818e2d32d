"""The formats in which models write tool calls: a grammar and a parser for each."""
