"""Export of a model's networks as LiteRT files for small devices, each verified against Keras."""
