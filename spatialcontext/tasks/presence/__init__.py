"""The presence task: classifying which structures a frame shows, given its primary organ."""
