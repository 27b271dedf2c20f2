"""What each event does to the rows. dispatch.py lists them all."""
