"""Training GSP-DAB-DETR and the detectors it is compared with."""
