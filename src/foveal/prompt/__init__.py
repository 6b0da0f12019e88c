"""From messages or text, and media, to token ids with spans that point at units."""
