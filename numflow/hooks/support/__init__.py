"""What the built-in hooks and the dispatcher build on. Nothing here imports a built-in hook."""
