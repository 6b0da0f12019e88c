"""`/render/*`: what the page cannot show without the server's help."""
