"""Storage in the project directory. Each file has one writer, and is append-only or replaced atomically."""
