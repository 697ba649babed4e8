"""Predictors for trained models, their backends, prediction on images and video, and ONNX export."""
