"""The bundled washer model."""
