"""The log that needs no broker. files.py says how its segments and its journal fit together."""
