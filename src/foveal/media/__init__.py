"""Media sources and their guards, and decoders that give what a viewer would show."""
