"""SpatialContext: its configuration, model, processor and pipelines. These files are copied into checkpoints."""
