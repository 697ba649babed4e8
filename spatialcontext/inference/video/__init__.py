"""Prediction on a recording or stream: an annotated copy, a JSON line for each frame, and a timeline."""
