"""A reader for each kind of file. `reading.py` chooses among them."""
