"""GSP-DAB-DETR."""
