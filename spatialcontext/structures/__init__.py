"""Images, and their annotations: boxes, masks and frame labels."""
