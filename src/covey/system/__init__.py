"""What Covey needs of the operating system and of Python: files, imports, memory and streams."""
