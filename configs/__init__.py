"""The bundled configs and prompts."""
