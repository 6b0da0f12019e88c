"""The syntaxes in which models write their thoughts and tool calls."""
