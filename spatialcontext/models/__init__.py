"""The code that is copied into checkpoints. Each folder is flat, and imports only libraries and itself."""
