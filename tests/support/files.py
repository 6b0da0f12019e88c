def write_files(root, files):
    """Lays out a stand-in for /proc and /sys, from contents by relative path."""
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{content}\n")
    return root
