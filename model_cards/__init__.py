"""Templates of the model cards, installed as `spatialcontext_model_cards`."""
