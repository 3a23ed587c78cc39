"""What the built-in hooks and the dispatcher both build on. Nothing here imports a hook."""
