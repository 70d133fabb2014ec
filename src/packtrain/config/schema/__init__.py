"""The pydantic models that declare the config keys.

Each field's docstring is user documentation: scripts/config_reference.py writes it to docs/config-keys.md and to the
JSON Schema.
"""
