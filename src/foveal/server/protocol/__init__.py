"""The forms of requests and replies that several routes share."""
