"""The syntaxes in which models write tool calls."""
