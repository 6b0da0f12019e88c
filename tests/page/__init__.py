"""The page, in headless Chromium, against a server process. As a package, its tests share one browser."""
