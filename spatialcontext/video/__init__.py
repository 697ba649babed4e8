"""Decoding, encoding, keyframes, optical flow and tracking."""
