"""The HTTP server. docs/server.md describes its interface."""
